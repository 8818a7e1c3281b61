//! A worker with no IPv4 address at all, for which the first address of every name is dead.

use super::member::{ready_node, run_pod};
use super::{Suite, ensure_eq};
use crate::harness::addresses::{GATEWAY, GATEWAY_6};
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch};
use agent_sim::example;
use anyhow::{Result, ensure};

pub const SUITE: Suite = Suite {
    name: "ipv6",
    by_default: false,
    boot,
    scenarios: &[("only-ipv6-and-dead-addresses", only_ipv6)],
};

const OWN: &str = "2001:db8::a";
/// It shares a longer prefix with the guest's own, and so is tried first.
const DEAD: &str = "2001:db8::b";
const CONFLIST: &str = r#"mode = "conflist"
conflist = '''{"cniVersion": "1.0.0", "name": "six", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "ranges": [[{"subnet": "fd00:200::/64"}]]}}]}'''"#;

fn boot(lab: &Lab) -> Result<Guest> {
    let config = example::with_node_records(example::CONFIG).replace("mode = \"bridge\"", CONFLIST);
    let mut cloud = lab.cloud.lock();
    cloud.store(
        "cluster.toml",
        config
            .replace("100.64.0.0/13", "fd00:100::/108")
            .replace("100.96.0.0/11", "fd00:200::/56"),
    );
    for name in ["api", "aws"].map(example::record) {
        cloud.route53.first_zone().set(&name, "A", &[GATEWAY]);
        cloud.route53.first_zone().set(&name, "AAAA", &[DEAD, GATEWAY_6]);
    }
    drop(cloud);
    let network = format!(
        "[Match]\nName=en*\n[Network]\nAddress={OWN}/64\nGateway={GATEWAY_6}\nDNS={GATEWAY_6}\nIPv6AcceptRA=no\n"
    );
    let endpoint = format!("AWS_ENDPOINT_URL=http://{}:4566\n", example::record("aws"));
    let mut files = Vec::new();
    for (path, text) in [
        ("/etc/systemd/network/10-lab.network", network),
        (agent_ports::paths::ENVIRONMENT, endpoint),
    ] {
        let file = lab.place.path(&path.replace('/', "-"));
        std::fs::write(&file, text)?;
        files.push((path.into(), file));
    }
    let (image, only_ipv6) = (Some(lab.image_with(&files)?), Some(OWN.parse()?));
    Guest::launch(
        lab,
        Launch {
            image,
            only_ipv6,
            ..Launch::from_image("nodes", 'a')
        }
        .without_cloud_init(),
    )
}

fn only_ipv6(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let _dns = lab.serve_ipv6()?;
    guest.converges()?;
    ensure_eq!(guest.sh("ip -4 -o address show scope global")?, "");
    guest.sh(&format!("ip -6 neighbour | grep '^{DEAD} '"))?;
    ensure_eq!(ready_node(lab, guest)?["status"]["addresses"][0]["address"], OWN);
    let name = example::record(&format!("{}.nodes", guest.id));
    ensure_eq!(
        ["A", "AAAA"].map(|kind| lab.cloud.lock().route53.first_zone().listed(&name, kind).concat()),
        ["", OWN]
    );
    let pod = run_pod(lab, guest)?;
    ensure!(pod.starts_with("fd00:200::"), "the pod has {pod}");
    Ok(())
}
