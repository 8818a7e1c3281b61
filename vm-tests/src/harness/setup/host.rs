//! The programs that the lab runs on the host.

use super::{AWS_CLI, AWS_PROVIDER, Cache, MOTO, TERRAFORM, digest, project, unless_current};
use crate::harness::process::{Run, as_root, command, is_installed, progress};
use anyhow::{Result, bail, ensure};
use std::fs;
use std::path::{Path, PathBuf};

/// Each program, and the Debian package that has it. None of these starts a service.
const PROGRAMS: &[(&str, &str)] = &[
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("qemu-img", "qemu-utils"),
    ("debootstrap", "debootstrap"),
    ("dnsmasq", "dnsmasq-base"),
    ("ip", "iproute2"),
    ("mke2fs", "e2fsprogs"),
    ("unshare", "util-linux"),
    ("strip", "binutils"),
    ("dpkg-deb", "dpkg"),
    ("unxz", "xz-utils"),
    ("curl", "curl"),
    ("openssl", "openssl"),
];

fn install(packages: &[&str]) -> Result<()> {
    let is_served = cfg!(all(target_os = "linux", target_arch = "x86_64")) && is_installed("apt-get");
    if !is_served {
        bail!(
            "the lab sets itself up only on x86-64 Debian and Ubuntu. Missing here, by their Debian names: {}. \
             `cargo lab demo --simulated` and `cargo test --workspace` need none of them",
            packages.join(", ")
        );
    }
    progress(format!("Installing {}", packages.join(", ")));
    let mut options = Vec::new();
    let mut wanted: Vec<String> = packages.iter().map(|package| package.to_string()).collect();
    // QEMU's packages must all be of one version. If one came from backports, so must the other, and that
    // source may no longer be configured. It is named here for this one installation only.
    let backports = tempfile::Builder::new().suffix(".list").tempfile()?;
    if packages.contains(&"qemu-system-x86")
        && command("dpkg-query", "-W -f ${Version} qemu-utils")
            .text()
            .is_ok_and(|version| version.contains("~bpo"))
        && let Some(release) = os_release("VERSION_CODENAME")
    {
        let suite = format!("{release}-backports");
        if !command("apt-cache", "policy").text()?.contains(&suite) {
            let keyring = "/usr/share/keyrings/debian-archive-keyring.gpg";
            fs::write(
                &backports,
                format!("deb [signed-by={keyring}] {} {suite} main\n", debian_mirror()),
            )?;
            options.push(format!("-oDir::Etc::SourceList={}", backports.path().display()));
        }
        wanted.extend(["-t".into(), suite, "qemu-utils".into()]);
    }
    let apt = |words: &str| as_root("env", &format!("DEBIAN_FRONTEND=noninteractive apt-get -qq {words}"));
    // One broken third-party source must not stop us.
    apt("update").args(&options).text().ok();
    apt("install -y --no-install-recommends")
        .args(&options)
        .args(wanted)
        .text()
        .map(drop)
}

fn os_release(key: &str) -> Option<String> {
    let text = fs::read_to_string("/etc/os-release").ok()?;
    text.lines()
        .find_map(|line| Some(line.strip_prefix(key)?.strip_prefix('=')?.trim_matches('"').into()))
}

pub fn packages() -> Result<()> {
    let mut missing: Vec<&str> = PROGRAMS
        .iter()
        .filter(|(program, _)| !is_installed(program))
        .map(|(_, package)| *package)
        .collect();
    if !Path::new("/usr/share/keyrings/debian-archive-keyring.gpg").exists() {
        missing.push("debian-archive-keyring");
    }
    if missing.is_empty() { Ok(()) } else { install(&missing) }
}

/// The mirror that this host's apt uses for Debian, or else Debian's own.
pub fn debian_mirror() -> String {
    let sources = command("apt-get", "indextargets --format $(REPO_URI)")
        .args(["Origin: Debian", "Label: Debian"])
        .text();
    sources
        .ok()
        .and_then(|text| text.lines().find(|uri| uri.starts_with("http")).map(String::from))
        .unwrap_or("http://deb.debian.org/debian".into())
}

pub fn kubernetes(cache: &Cache, version: &str, programs: &[&str]) -> Result<()> {
    if programs
        .iter()
        .all(|program| cache.kubernetes_of(version, program).exists())
    {
        return Ok(());
    }
    progress(format!("Fetching Kubernetes {version}"));
    let prefix = cache.root.join(format!("kubernetes-{version}"));
    if is_installed("micromamba") {
        let packages = ["server", "node", "client"].map(|part| format!("kubernetes-{part}={version}"));
        return command("micromamba", "create -y -q -c conda-forge -p")
            .arg(prefix)
            .args(packages)
            .text()
            .map(drop);
    }
    fs::create_dir_all(prefix.join("bin"))?;
    for program in programs {
        let url = format!("https://dl.k8s.io/release/v{version}/bin/linux/amd64/{program}");
        let partial = cache.kubernetes_of(version, program).with_extension("partial");
        download(&url, &partial)?;
        command("chmod", "755").arg(&partial).text()?;
        fs::rename(partial, cache.kubernetes_of(version, program))?;
    }
    Ok(())
}

/// Checks it against the hash that is published beside it.
fn download(url: &str, file: &Path) -> Result<()> {
    command("curl", &format!("-fL --retry 3 --progress-bar {url} -o"))
        .arg(file)
        .show()?;
    let published = command("curl", &format!("-fsSL --retry 3 {url}.sha256")).text()?;
    let actual = command("sha256sum", "").arg(file).text()?;
    ensure!(
        actual.split(' ').next() == published.split(' ').next(),
        "{url} does not match its hash"
    );
    Ok(())
}

/// The newest that conda-forge has.
pub fn coredns(cache: &Cache) -> Result<()> {
    const VERSION: &str = "1.8.4";
    if cache.coredns().exists() {
        return Ok(());
    }
    progress(format!("Fetching CoreDNS {VERSION}"));
    let prefix = cache.root.join(format!("coredns-{VERSION}"));
    if is_installed("micromamba") {
        return command(
            "micromamba",
            &format!("create -y -q -c conda-forge coredns={VERSION} -p"),
        )
        .arg(prefix)
        .text()
        .map(drop);
    }
    let (archive, releases) = (
        prefix.join("coredns.tgz"),
        "https://github.com/coredns/coredns/releases/download",
    );
    fs::create_dir_all(prefix.join("bin"))?;
    download(
        &format!("{releases}/v{VERSION}/coredns_{VERSION}_linux_amd64.tgz"),
        &archive,
    )?;
    command("tar", "-xf")
        .arg(archive)
        .arg("-C")
        .arg(prefix.join("bin"))
        .text()
        .map(drop)
}

/// moto, against which the AWS adapters are tested.
pub fn moto(cache: &Cache) -> Result<PathBuf> {
    from_pypi(&format!("moto[server]=={MOTO}"), cache.moto_server())
}

pub fn aws_cli(cache: &Cache) -> Result<PathBuf> {
    from_pypi(&format!("awscli=={AWS_CLI}"), cache.aws_cli())
}

/// `program` is in the `bin` of a virtual environment of its own.
fn from_pypi(requirement: &str, program: PathBuf) -> Result<PathBuf> {
    if !program.exists() {
        if command("python3", "-m ensurepip --version").text().is_err() {
            install(&["python3-venv"])?;
        }
        progress(format!("Installing {requirement}"));
        let environment = program.ancestors().nth(2).unwrap_or(&program);
        command("python3", "-m venv --clear").arg(environment).text()?;
        command(program.with_file_name("pip"), "install -q")
            .arg(requirement)
            .text()?;
    }
    Ok(program)
}

/// Terraform and the AWS provider, for a lab that has no network.
pub fn terraform(cache: &Cache) -> Result<()> {
    let prefix = cache.terraform();
    if prefix.join("plugins").exists() {
        return Ok(());
    }
    progress("Fetching Terraform and its AWS provider");
    if is_installed("micromamba") {
        let packages = format!("terraform={TERRAFORM} terraform-provider-aws={AWS_PROVIDER}");
        let mut create = command("micromamba", &format!("create -y -q -c conda-forge {packages} -p"));
        return create.arg(prefix).text().map(drop);
    }
    ensure!(
        is_installed("terraform"),
        "this suite needs terraform or micromamba on the path"
    );
    fs::create_dir_all(prefix.join("bin"))?;
    let provider = format!("aws = {{ source = \"hashicorp/aws\", version = \"{AWS_PROVIDER}\" }}");
    fs::write(
        prefix.join("main.tf"),
        format!("terraform {{\n required_providers {{ {provider} }}\n}}\n"),
    )?;
    let script = "ln -sf \"$(command -v terraform)\" bin/ && terraform providers mirror plugins";
    command("sh", "-c").arg(script).current_dir(prefix).text().map(drop)
}

/// iam-simulate, by which the generated IAM policies are judged.
pub fn iam_simulator(cache: &Cache) -> Result<()> {
    let source = project("vm-tests/iam");
    let directory = cache.iam_simulator();
    if !is_installed("npm") {
        install(&["nodejs", "npm"])?;
    }
    unless_current(&directory.with_extension("stamp"), &digest(&[&source])?, || {
        progress("Installing the IAM simulator");
        command("cp", "-rT").args([&source, &directory]).text()?;
        command("npm", "ci --ignore-scripts --no-audit")
            .current_dir(&directory)
            .text()
            .map(drop)
    })?;
    // Under sudo, the user's own Node.js may not be on the path.
    let node = command("node", "--print process.execPath").text()?;
    command("ln", "-sf")
        .arg(node)
        .arg(directory.join("node"))
        .text()
        .map(drop)
}
