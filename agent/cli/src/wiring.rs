//! The real world behind the ports.

use agent_aws::{Aws, Reach};
use agent_host::{Imds, LinuxDisks, LinuxDownloads, LinuxFiles, LinuxHost, LinuxNetwork, SystemBus, is_ipv6_only};
use agent_ports::{Ports, paths};
use std::sync::Arc;
use tokio::signal::unix::{SignalKind, signal};

/// Nothing is contacted until a port is called.
pub fn ports() -> anyhow::Result<(Ports, Arc<Aws>)> {
    // A parent that ignores SIGCHLD passes that on, and exit codes would then be lost. Any handler undoes it.
    drop(signal(SignalKind::child())?);
    let metadata = Arc::new(Imds::from_environment()?);
    let asked = metadata.clone();
    let reach = move || Reach {
        metadata_by_ipv6: asked.answers_by_ipv6(),
        is_ipv6_only: is_ipv6_only(),
    };
    let aws = Arc::new(Aws::from_environment(reach));
    let ports = Ports {
        metadata,
        s3: aws.clone(),
        ec2: aws.clone(),
        route53: aws.clone(),
        scaling: aws.clone(),
        sts: aws.clone(),
        downloads: Arc::new(LinuxDownloads),
        files: Arc::new(LinuxFiles),
        host: Arc::new(LinuxHost::default()),
        disks: Arc::new(LinuxDisks),
        systemd: Arc::new(SystemBus::default()),
        network: Arc::new(LinuxNetwork::default()),
    };
    Ok((ports, aws))
}

pub fn require_root(command: &str) -> anyhow::Result<()> {
    anyhow::ensure!(
        nix::unistd::geteuid().is_root(),
        "`agent {command}` needs root; use sudo"
    );
    Ok(())
}

/// Takes the endpoints and proxies that the unit gives the daemon, so that a command sees what the daemon sees.
/// Variables that are set already win. Must be called before any thread is started.
pub fn adopt_daemon_environment() {
    let text = std::fs::read_to_string(paths::ENVIRONMENT).unwrap_or_default();
    let is_name = |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    // In reverse, since systemd lets the last assignment win.
    for (name, value) in text.lines().rev().filter_map(|line| line.split_once('=')) {
        let name = name.trim();
        let value = value.trim().trim_matches(['"', '\'']);
        if is_name(name) && !value.contains('\0') && std::env::var_os(name).is_none() {
            // SAFETY: there is no other thread yet that could be reading the environment.
            #[allow(unsafe_code)]
            unsafe {
                std::env::set_var(name, value);
            }
        }
    }
}
