//! kubeadm, ctr, iptables, image credential providers and kOps' channels.

use crate::command;
use agent_ports::{Secret, paths};
use ipnet::IpNet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Output};

pub async fn kubeadm(words: &[&str], scratch: &str) -> io::Result<String> {
    if words.contains(&"--dry-run") {
        tokio::fs::create_dir_all(scratch).await?;
    }
    let mut kubeadm = command::new("kubeadm")?;
    kubeadm.args(words).env("KUBEADM_INIT_DRYRUN_DIR", scratch);
    command::stdout(command::output_within(kubeadm, 240).await?)
}

/// It is safe to kill: it notes an add-on as applied only once that is whole.
pub async fn apply_channel(program: &str, channel: &str, environment: &[(String, String)]) -> io::Result<()> {
    let mut channels = command::new(program)?;
    channels
        .args(["apply", "channel", channel, "--v=4", "--yes"])
        .env("HOME", "/root");
    // It reads the store in the same way as the agent.
    let leads_to_store = |name: &str| name.starts_with("AWS_") || agent_ports::S3_VARIABLES.contains(&name);
    channels.envs(std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(leads_to_store)));
    channels.envs(environment.iter().cloned());
    command::stdout(command::output_within(channels, 300).await?).map(drop)
}

pub async fn image_credential_provider(
    program: &str,
    request: &str,
    environment: &[(String, String)],
) -> io::Result<Secret> {
    // A request is far smaller than a pipe's buffer, so it can be written before anything reads.
    let (input, mut writer) = io::pipe()?;
    writer.write_all(request.as_bytes())?;
    drop(writer);
    let mut provider = command::new(program)?;
    provider.envs(environment.iter().cloned()).stdin(input);
    // kubelet allows a provider as long.
    let mut output = command::output_within(provider, 60).await?;
    if !output.status.success() {
        // Only its errors are shown, since a password would be in its output.
        output.stdout.clear();
    }
    command::stdout(output).map(Secret::new)
}

fn ctr(socket: &str) -> io::Result<Command> {
    let mut ctr = command::new("ctr")?;
    ctr.args(["--address", socket, "--namespace", "k8s.io"]);
    Ok(ctr)
}

/// ctr takes only a plain archive, so a gzipped one is first unpacked beside itself.
pub fn import_images(socket: &str, path: &str) -> io::Result<()> {
    let mut source = BufReader::new(File::open(path)?);
    let mut plain = path.to_owned();
    if source.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
        plain += ".tar";
        io::copy(
            &mut flate2::read::MultiGzDecoder::new(source),
            &mut File::create(&plain)?,
        )?;
    }
    command::stdout(ctr(socket)?.args(["images", "import", &plain]).output()?).map(drop)
}

pub async fn alias_image(socket: &str, image: &str, alias: &str) -> io::Result<()> {
    for words in [
        &["tag", "--force", image, alias][..],
        &["label", alias, "io.cri-containerd.pinned=pinned"],
    ] {
        let mut ctr = ctr(socket)?;
        ctr.arg("images").args(words);
        command::stdout(command::output_within(ctr, 60).await?)?;
    }
    Ok(())
}

pub async fn run_in_image(image_id: &str, directory: &str, words: &[String]) -> io::Result<()> {
    let mut ctr = ctr(paths::CONTAINERD_SOCKET)?;
    ctr.args(["run", "--rm", "--read-only", "--mount"]);
    ctr.arg(format!("type=bind,src={directory},dst={directory},options=rbind:rw"));
    ctr.arg(image_id)
        .arg(format!("bootstrap-agent-{:08x}", fastrand::u32(..)))
        .args(words);
    command::stdout(command::output_within(ctr, 3000).await?).map(drop)
}

/// The rule goes first in its chain. It passes over what kube-proxy and portmap have marked for masquerading.
async fn exemption(verb: &str, range: IpNet) -> io::Result<Output> {
    let mut iptables = command::new(if range.addr().is_ipv4() {
        "iptables"
    } else {
        "ip6tables"
    })?;
    let rule = format!("-s {range} -d {range} -m mark --mark 0/0x6000 -m comment --comment bootstrap-agent -j ACCEPT");
    iptables
        .args(["--wait", "10", "-t", "nat", verb, "POSTROUTING"])
        .args(rule.split(' '));
    command::output_within(iptables, 30).await
}

pub async fn has_exemption(range: IpNet) -> io::Result<bool> {
    match exemption("--check", range).await? {
        output if output.status.code() == Some(1) => Ok(false),
        output => command::stdout(output).map(|_| true),
    }
}

pub async fn add_exemption(range: IpNet) -> io::Result<()> {
    command::stdout(exemption("--insert", range).await?).map(drop)
}

pub async fn remove_exemption(range: IpNet) -> io::Result<()> {
    command::stdout(exemption("--delete", range).await?).map(drop)
}
