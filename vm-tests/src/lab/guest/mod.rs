//! A guest: one EC2 instance, as a QEMU process.

pub mod disks;
mod hotplug;
mod machine;
mod monitor;

pub use hotplug::Wiring;

use super::Lab;
use crate::harness::addresses::GATEWAY;
use crate::harness::process::{Daemon, eventually};
use crate::harness::setup::Debian;
use agent_model::finding::Code;
use agent_model::status::{FindingStatus, Status};
use agent_sim::cloud::Ec2Instance;
use anyhow::{Context, Result, ensure};
use hotplug::Hotplug;
use machine::Machine;
use nix::sys::socket::{setsockopt, sockopt};
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

/// Emulation on a busy machine is slow. This only has to end a hang.
pub const PATIENCE: u64 = 720;

pub struct Launch {
    pub zone: char,
    pub debian: Debian,
    pub user_data: Option<Vec<u8>>,
    /// Whether the image has the agent's unit enabled.
    pub unit_enabled: bool,
    /// More arguments for the kernel.
    pub kernel: String,
    pub can_be_saved: bool,
    /// With more than one emulated CPU, a kernel that patches its own code now and then panics on a stale breakpoint.
    pub cpus: u8,
    /// A terminated instance, whose root disk is the image.
    pub disk_of: Option<String>,
    pub image: Option<PathBuf>,
    /// It has this address, and none of IPv4.
    pub only_ipv6: Option<Ipv6Addr>,
}

impl Default for Launch {
    fn default() -> Self {
        Self {
            zone: 'a',
            debian: Debian::default(),
            user_data: None,
            unit_enabled: false,
            kernel: String::new(),
            can_be_saved: false,
            cpus: 1,
            disk_of: None,
            image: None,
            only_ipv6: None,
        }
    }
}

impl Launch {
    /// As the README has it: cloud-config writes the boot config and starts the unit.
    pub fn by_cloud_config(group: &str) -> Self {
        Self {
            user_data: Some(agent_sim::example::user_data(group).into()),
            ..Self::default()
        }
    }

    /// The quickest way: the unit is enabled in the image, and the user data is the boot config itself.
    pub fn from_image(group: &str, zone: char) -> Self {
        Self {
            zone,
            user_data: Some(agent_sim::example::boot_config(group).into()),
            unit_enabled: true,
            ..Self::default()
        }
    }

    /// Makes the guest's clock run `factor` times slower, by overstating how fast its time stamp counter is.
    /// It then sees a faster CPU: its deadlines are met, and its periodic work costs the host less.
    pub fn slowed(self, lab: &Lab, factor: f64) -> Result<Self> {
        if lab.place.cache.kvm {
            return Ok(self);
        }
        let cpus = std::fs::read_to_string("/proc/cpuinfo")?;
        let mhz = cpus
            .lines()
            .find_map(|line| line.strip_prefix("cpu MHz")?.rsplit(' ').next()?.parse::<f64>().ok());
        let khz = 1000.0 * factor * mhz.context("/proc/cpuinfo gives no clock rate")?;
        Ok(Self {
            kernel: format!("{} tsc_early_khz={khz:.0} tsc=reliable clocksource=tsc", self.kernel),
            ..self
        })
    }

    /// For suites of many boots, where cloud-init has nothing to do and would take half of each.
    pub fn without_cloud_init(self) -> Self {
        Self {
            kernel: format!("{} cloud-init=disabled", self.kernel),
            ..self
        }
    }
}

pub struct Guest {
    pub id: String,
    pub address: Ipv4Addr,
    pub hotplug: Hotplug,
    reached_at: IpAddr,
    console: PathBuf,
    machine: Machine,
    qemu: Daemon,
}

impl Guest {
    pub fn launch(lab: &Lab, launch: Launch) -> Result<Self> {
        static LAUNCHED: AtomicU16 = AtomicU16::new(0);
        let number = LAUNCHED.fetch_add(1, Ordering::Relaxed);
        let mut cloud = lab.cloud.lock();
        let instance = cloud.launch(number, launch.zone, launch.user_data);
        (instance.ipv6, instance.has_ipv4) = (launch.only_ipv6, launch.only_ipv6.is_none());
        let Ec2Instance { id, mac, ipv4, .. } = instance.clone();
        drop(cloud);
        let enabled = if launch.unit_enabled {
            "systemd.wants=bootstrap-agent.service"
        } else {
            ""
        };
        let kernel = format!("{enabled} {}", launch.kernel);
        let machine = Machine {
            number,
            debian: launch.debian,
            id: id.clone(),
            mac,
            kernel,
            can_be_saved: launch.can_be_saved,
            cpus: launch.cpus,
        };
        machine.build(lab, launch.disk_of.as_deref(), launch.image.as_deref())?;
        let (qemu, hotplug) = machine.power_on(lab, "")?;
        let reached_at = launch.only_ipv6.map_or(ipv4.into(), IpAddr::from);
        Ok(Self {
            reached_at,
            console: lab.place.path(&format!("{id}.console")),
            id,
            address: ipv4,
            hotplug,
            machine,
            qemu,
        })
    }

    /// In place of the role that its boot config implies. It has not yet booted far enough to tell.
    pub fn assume_role(&self, lab: &Lab, role: &str) -> Result<()> {
        lab.cloud
            .lock()
            .instances
            .get_mut(&self.id)
            .context("no such instance")?
            .group = role.into();
        Ok(())
    }

    /// What the guest had not sent to its disks is lost.
    pub fn cut_power(&mut self) -> Result<()> {
        self.hotplug = Hotplug::default();
        self.qemu.0.kill()?;
        Ok(self.qemu.0.wait().map(drop)?)
    }

    /// After a cut or a power-off.
    pub fn power_on(&mut self, lab: &Lab) -> Result<()> {
        (self.qemu, self.hotplug) = self.machine.power_on(lab, "")?;
        Ok(())
    }

    /// The same, with other arguments for the kernel.
    pub fn power_on_with(&mut self, lab: &Lab, kernel: &str) -> Result<()> {
        self.machine.kernel = kernel.into();
        self.power_on(lab)
    }

    /// Takes a snapshot, and leaves the guest off.
    pub fn save(&mut self, lab: &Lab) -> Result<()> {
        self.machine.save(lab).and_then(|()| self.cut_power())
    }

    /// After a cut, goes on from the snapshot, with the clock put right.
    pub fn restore(&mut self, lab: &Lab) -> Result<()> {
        (self.qemu, self.hotplug) = self.machine.restore(lab)?;
        self.await_shell()?;
        self.sh(&format!("date -s @{}", std::time::UNIX_EPOCH.elapsed()?.as_secs()))
            .map(drop)
    }

    /// Pulls the plug, and tells the cloud that the instance is gone.
    pub fn terminate(&mut self, lab: &Lab) -> Result<()> {
        self.cut_power().map(|()| lab.cloud.lock().terminate(&self.id))
    }

    pub fn console(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&std::fs::read(&self.console)?).into())
    }

    /// Runs a bash script as root, and returns its output if every command in it succeeds.
    pub fn sh(&self, script: &str) -> Result<String> {
        let (code, output) = run_script(self.reached_at, script)?;
        ensure!(code == 0, "`{script}` ended with {code}:\n{output}");
        Ok(output)
    }

    pub fn await_shell(&self) -> Result<()> {
        eventually(PATIENCE, "the guest's network", || self.sh("true").map(drop))
    }

    pub fn upload(&self, file: &Path, to: &str) -> Result<()> {
        let (listener, mut file) = (TcpListener::bind((GATEWAY, 0))?, std::fs::File::open(file)?);
        let port = listener.local_addr()?.port();
        std::thread::spawn(move || std::io::copy(&mut file, &mut listener.accept()?.0));
        self.sh(&format!("cat < /dev/tcp/{GATEWAY}/{port} > {to}")).map(drop)
    }

    /// Ahead of the agent and kubelet, for a scenario that is not about pulling.
    pub fn pull(&self, image: &str) -> Result<()> {
        eventually(PATIENCE, image, || {
            self.sh(&format!("ctr -n k8s.io images pull {image}")).map(drop)
        })
    }

    pub fn enlarge(&self, volume: &str, bytes: u64) -> Result<()> {
        self.machine.resize(volume, bytes)
    }

    pub fn plug_interface(&self, mac: &str) -> Result<()> {
        self.machine.plug_interface(mac)
    }

    /// As EC2 does to stop, terminate or reboot an instance. It waits for the power-off. The cloud is not told.
    pub fn press_power_button(&mut self) -> Result<()> {
        // To save time, a guest boots with the drivers of its disks and its network only.
        self.sh("modprobe -a button evdev")?;
        eventually(120, "logind to watch the button", || {
            self.sh("journalctl -b -u systemd-logind | grep 'Power Button'")
        })?;
        // No one can ask for its journal afterwards.
        self.sh(
            "systemd-run --quiet -p DefaultDependencies=no -p StandardOutput=file:/dev/ttyS0 \
                 journalctl -f -n 0 -o short-monotonic -u 'bootstrap-agent*'",
        )?;
        self.machine.press_power_button()?;
        eventually(PATIENCE, "the power-off", || {
            self.qemu.0.try_wait()?.map(drop).context("it is still up")
        })
    }

    pub fn reboot(&self) -> Result<()> {
        self.reboot_by("systemd-run --quiet --on-active=1 systemctl reboot")
    }

    pub fn reboot_by(&self, script: &str) -> Result<()> {
        let boot_id = || self.sh("cat /proc/sys/kernel/random/boot_id");
        let before = boot_id()?;
        self.sh(script)?;
        eventually(PATIENCE, "the reboot", || {
            ensure!(boot_id()? != before, "it is still up");
            Ok(())
        })
    }

    pub fn status(&self) -> Result<Status> {
        Ok(serde_json::from_str(&self.ask_agent("GET /v1/status")?)?)
    }

    /// The body of the answer to a method and a path, which reach the agent's socket as root's.
    pub fn ask_agent(&self, request: &str) -> Result<String> {
        let (mut stream, mut reply) = (
            TcpStream::connect_timeout(&(self.reached_at, 2223).into(), Duration::from_secs(3))?,
            String::new(),
        );
        stream.set_read_timeout(Some(Duration::from_secs(30)))?;
        stream.write_all(format!("{request} HTTP/1.0\r\n\r\n").as_bytes())?;
        stream.read_to_string(&mut reply)?;
        Ok(reply
            .split_once("\r\n\r\n")
            .context("the agent does not answer")?
            .1
            .into())
    }

    pub fn until(&self, what: &str, mut test: impl FnMut(&Status) -> bool) -> Result<Status> {
        eventually(2 * PATIENCE, what, || {
            let status = self.status()?;
            ensure!(
                test(&status),
                "\n{}",
                anstream::adapter::strip_str(&agent_core::report::view::status(&status))
            );
            Ok(status)
        })
    }

    /// Waits until the node is ready and has no finding but that the store has another config.
    pub fn converges(&self) -> Result<Status> {
        self.until("convergence", |status| {
            status.ready
                && status.findings.iter().all(|finding| {
                    [Code::ConfigPending, Code::ConfigRolledBack]
                        .iter()
                        .any(|code| finding.code == code.id())
                })
        })
    }

    /// Waits until the first finding has this code, and each of `evidence` is somewhere in it.
    pub fn names(&self, code: Code, evidence: &[&str]) -> Result<()> {
        let matches = |finding: &FindingStatus| {
            let text = anstream::adapter::strip_str(&agent_core::report::view::finding(finding)).to_string();
            finding.code == code.id() && evidence.iter().all(|words| text.contains(words))
        };
        let what = format!("{} with {evidence:?}", code.id());
        let status = self.until(&what, |status| status.findings.first().is_some_and(matches))?;
        // Kept among the run's logs, since only a person can judge whether a finding reads well.
        let mut log = std::fs::File::options()
            .create(true)
            .append(true)
            .open(self.console.with_extension("status"))?;
        Ok(writeln!(
            log,
            "{}",
            anstream::adapter::strip_str(&agent_core::report::view::status(&status))
        )?)
    }
}

/// The exit code and the output of a script. It negates with `not`, since `set -e` ignores a command after `!`.
pub fn run_script(address: IpAddr, script: &str) -> Result<(i32, String)> {
    let mut stream = TcpStream::connect_timeout(&(address, 2222).into(), Duration::from_secs(3))?;
    stream.set_read_timeout(Some(Duration::from_secs(PATIENCE)))?;
    // A guest that was reset in the middle of a script says so only when it is asked.
    setsockopt(&stream, sockopt::KeepAlive, &true)?;
    setsockopt(&stream, sockopt::TcpKeepIdle, &10)?;
    setsockopt(&stream, sockopt::TcpKeepInterval, &10)?;
    write!(
        stream,
        "not() {{ ! \"$@\"; }}\n(set -eo pipefail\n{script}\n) </dev/null 2>&1\nprintf '\\nexit code %d' $?\n"
    )?;
    stream.shutdown(Shutdown::Write)?;
    let mut output = Vec::new();
    stream.read_to_end(&mut output)?;
    let output = String::from_utf8_lossy(&output);
    let (output, code) = output.rsplit_once("\nexit code ").context("the connection broke")?;
    Ok((code.parse()?, output.trim().into()))
}
