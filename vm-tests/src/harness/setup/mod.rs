//! Getting what the lab needs, and keeping it outside the checkout.

pub mod authority;
pub mod containers;
mod host;
pub mod image;
pub mod isolate;

pub use host::{aws_cli, iam_simulator, kubernetes, moto, terraform};

use super::process::{Run, command, progress};
use anyhow::{Context, Result};
use clap::ValueEnum;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

pub const KUBERNETES: &str = "1.34.3";
/// For an API server that is older than the guests' kubelet, and for a cluster to upgrade.
pub const OLDER_KUBERNETES: &str = "1.33.4";
/// Of the same minor version as [`KUBERNETES`]. Only one suite needs it.
pub const EARLIER_PATCH: &str = "1.34.0";
/// Of the oldest minor version whose control plane the agent runs.
pub const OLDEST_KUBERNETES: &str = "1.31.4";
pub const KUBERNETES_VERSIONS: [&str; 3] = [OLDEST_KUBERNETES, OLDER_KUBERNETES, KUBERNETES];
pub const PROGRAMS: [&str; 7] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-proxy",
    "kube-scheduler",
    "kubeadm",
    "kubectl",
    "kubelet",
];
const MOTO: &str = "5.2.7";
const AWS_CLI: &str = "1.46.3";
const TERRAFORM: &str = "1.15.5";
const AWS_PROVIDER: &str = "6.46.0";
const FIRST_RELEASE: &str = "89bee71";
const PROJECT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Debian {
    /// 12
    Bookworm,
    /// 13
    #[default]
    Trixie,
    /// 13 as its own AMI has it, with nothing of a node's installed.
    Stock,
}

impl Debian {
    pub fn suite(self) -> &'static str {
        match self {
            Self::Bookworm => "bookworm",
            Self::Trixie | Self::Stock => "trixie",
        }
    }

    /// Of its tree and its image in the cache.
    pub fn name(self) -> &'static str {
        if self == Self::Stock { "stock" } else { self.suite() }
    }
}

/// What takes minutes to get, and few suites need.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Extra {
    Bookworm,
    Containerd2,
    Stock,
}

pub struct Cache {
    pub root: PathBuf,
    pub kvm: bool,
    /// Guests get the release build of the agent.
    pub release: bool,
    /// Noted at the start, because building the workspace replaces the file.
    pub lab_program: PathBuf,
}

impl Cache {
    pub fn open(root: Option<PathBuf>, kvm: bool, release: bool) -> Result<Self> {
        let home = || std::env::home_dir().map(|home| home.join(".cache"));
        let usual = || {
            Some(
                std::env::var_os("XDG_CACHE_HOME")
                    .map(PathBuf::from)
                    .or_else(home)?
                    .join("bootstrap-agent"),
            )
        };
        let root = root
            .or_else(usual)
            .context("there is no home directory; give --cache DIR")?;
        fs::create_dir_all(&root)?;
        Ok(Self {
            root: root.canonicalize()?,
            kvm,
            release,
            lab_program: std::env::current_exe()?,
        })
    }

    pub fn for_release(self) -> Self {
        Self { release: true, ..self }
    }

    pub fn kubernetes(&self, program: &str) -> PathBuf {
        self.kubernetes_of(KUBERNETES, program)
    }

    pub fn kubernetes_of(&self, version: &str, program: &str) -> PathBuf {
        self.kubernetes_programs(version).join(program)
    }

    pub fn kubernetes_programs(&self, version: &str) -> PathBuf {
        self.root.join(format!("kubernetes-{version}/bin"))
    }

    pub fn moto_server(&self) -> PathBuf {
        self.root.join(format!("moto-{MOTO}/bin/moto_server"))
    }

    pub fn aws_cli(&self) -> PathBuf {
        self.root.join(format!("awscli-{AWS_CLI}/bin/aws"))
    }

    /// It has `bin/terraform`, and the AWS provider in `plugins`.
    pub fn terraform(&self) -> PathBuf {
        self.root.join(format!("terraform-{TERRAFORM}-aws-{AWS_PROVIDER}"))
    }

    pub fn iam_simulator(&self) -> PathBuf {
        self.root.join("iam-simulator")
    }

    /// A repository for the apt of [`Debian::Stock`].
    pub fn stock_packages(&self) -> PathBuf {
        self.rootfs(Debian::Stock).with_extension("packages")
    }

    pub fn coredns(&self) -> PathBuf {
        self.root.join("coredns-1.8.4/bin/coredns")
    }

    pub fn agent(&self) -> PathBuf {
        self.lab_program
            .with_file_name(if self.release { "../release/agent" } else { "agent" })
    }

    pub fn released_agent(&self) -> PathBuf {
        self.root.join(format!("agent-{FIRST_RELEASE}"))
    }

    pub fn released_package(&self) -> PathBuf {
        self.released_agent().with_extension("deb")
    }

    pub fn package(&self) -> PathBuf {
        self.root.join("bootstrap-agent.deb")
    }

    pub fn containerd_2(&self) -> PathBuf {
        self.root.join("containerd-2")
    }

    pub fn rootfs(&self, debian: Debian) -> PathBuf {
        self.root.join(debian.name())
    }

    pub fn image(&self, debian: Debian) -> PathBuf {
        self.rootfs(debian).with_extension("img")
    }

    /// Holds a run's disks while it lasts, and its logs until the next run of that name.
    pub fn run_directory(&self, name: &str) -> PathBuf {
        self.root.join("runs").join(name)
    }

    /// Keeps a second lab from rebuilding the image under this one's guests.
    pub fn lock(&self) -> Result<File> {
        let lock = File::create(self.root.join("lock"))?;
        lock.try_lock()
            .context("another lab is using the cache; stop it first, or give --cache DIR")?;
        Ok(lock)
    }
}

/// Give it `--workspace` where the AWS SDK is involved: another selection of packages would build that again.
pub fn cargo(words: &str) -> Command {
    let mut cargo = command(std::env::var_os("CARGO").unwrap_or("cargo".into()), words);
    // `cargo run` set these for us, and build scripts that watch them would run again.
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    cargo.current_dir(PROJECT);
    cargo
}

pub fn build_agent(cache: &Cache) -> Result<PathBuf> {
    progress("Building the agent (the first build compiles the AWS SDK, which takes minutes)");
    let what = if cache.release {
        "--release --package bootstrap-agent"
    } else {
        "--workspace"
    };
    cargo(&format!("build --locked {what}")).show()?;
    Ok(cache.agent())
}

/// Makes the guest image current, and `extras` too.
pub fn prepare(cache: &Cache, extras: &BTreeSet<Extra>) -> Result<()> {
    host::packages()?;
    host::kubernetes(cache, KUBERNETES, &PROGRAMS)?;
    host::coredns(cache)?;
    let deb = cache.package();
    Command::new(project("packaging/build-deb"))
        .arg(build_agent(cache)?)
        .arg(&deb)
        .env("SOURCE_DATE_EPOCH", "0")
        .text()?;
    let extras = extras.iter().filter_map(Extra::to_possible_value);
    isolate::command(cache, "image")
        .arg(deb)
        .arg(host::debian_mirror())
        .args(extras.map(|extra| extra.get_name().to_owned()))
        .show()
}

/// Builds the first release and its package from the repository's history, once.
pub fn released_agent(cache: &Cache) -> Result<()> {
    let program = cache.released_agent();
    if cache.released_package().exists() {
        return Ok(());
    }
    let source = program.with_extension("source");
    fs::remove_dir_all(&source).ok();
    command("git", "clone --quiet --no-checkout")
        .arg(PROJECT)
        .arg(&source)
        .text()?;
    command("git", &format!("checkout --quiet {FIRST_RELEASE}"))
        .current_dir(&source)
        .text()?;
    if !program.exists() {
        progress("Building the first release (this compiles the AWS SDK again, once)");
        cargo("build --locked --package bootstrap-agent --target-dir target")
            .current_dir(&source)
            .show()?;
        fs::rename(source.join("target/debug/agent"), &program)?;
    }
    let mut packing = Command::new(source.join("packaging/build-deb"));
    packing.arg(&program).arg(cache.released_package()).text()?;
    Ok(fs::remove_dir_all(source)?)
}

pub fn project(path: &str) -> PathBuf {
    Path::new(PROJECT).join(path)
}

/// Does `work` unless it was last done for the same `inputs`.
fn unless_current(stamp: &Path, inputs: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    if fs::read_to_string(stamp).ok().as_deref() != Some(inputs) {
        fs::remove_file(stamp).ok();
        work()?;
        fs::write(stamp, inputs)?;
    }
    Ok(())
}

/// A digest of the contents of files, and of the files in directories.
pub fn digest(paths: &[&Path]) -> Result<String> {
    let sums = Command::new("find")
        .args(paths)
        .args("-type f -exec sha256sum {} +".split(' '))
        .text()?;
    let mut sums: Vec<&str> = sums.lines().filter_map(|line| line.split(' ').next()).collect();
    sums.sort_unstable();
    Ok(agent_model::text::sha256_hex(sums.concat()))
}
