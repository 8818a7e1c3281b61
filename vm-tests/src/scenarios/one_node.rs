//! A cluster of one node, with the oldest Kubernetes that the agent accepts and every image behind a login.
//! Its etcd volume is taken from under it, its power button is pressed, and at last it is restored on a new instance.

use super::cluster::{slow_machines_before_1_34, start};
use super::member::ready_node;
use super::{Guests, Suite, agent_pid, ensure_eq, policies, protections};
use crate::cloud::registry::{ECR_PROVIDER, Registry};
use crate::harness::process::{Run, eventually};
use crate::harness::setup::{KUBERNETES, OLDEST_KUBERNETES, containers};
use crate::lab::Lab;
use crate::lab::etcd::Etcd;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use agent_ports::fault::Step;
use agent_ports::names::VolumeId;
use agent_ports::paths;
use agent_sim::example;
use agent_sim::faults::Effect;
use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub const SUITE: Suite<Cluster> = Suite {
    name: "one-node",
    by_default: false,
    boot,
    scenarios: &[
        ("oldest-kubernetes-from-ecr", comes_up),
        ("etcd-volume-is-unmounted", |lab, cluster| {
            unmounted(lab, &cluster.node, "umount")
        }),
        ("etcd-volume-is-unmounted-lazily", |lab, cluster| {
            unmounted(lab, &cluster.node, "umount --lazy")
        }),
        ("etcd-volume-goes-read-only", read_only),
        ("power-button-keeps-the-slot", power_button),
        ("restore-pulls-etcd-with-a-login", restore),
        ("control-plane-policy-is-judged", |lab, cluster| {
            cluster.node.converges()?;
            policies::of_a_member(lab, &cluster.node)
        }),
    ],
};

/// Where in the registry Kubernetes' images are.
const FOLDER: &str = "kubernetes";

pub struct Cluster {
    node: Guest,
    image: PathBuf,
    registry: Registry,
}

impl Guests for Cluster {
    const ARE_A_CLUSTER: bool = true;
    fn all(&self) -> &[Guest] {
        std::slice::from_ref(&self.node)
    }
}

fn config(registry: &str) -> String {
    let config = example::with_one_volume()
        .replace(KUBERNETES, OLDEST_KUBERNETES)
        .replace(
            "[cluster]",
            &format!("[cluster]\nimage_repository = \"{registry}/{FOLDER}\""),
        )
        .replace(
            "[groups.control-plane]",
            &format!("[groups.control-plane]\necr_credential_provider = {ECR_PROVIDER:?}"),
        );
    config + "\n[backups]\nevery = \"30s\"\n" + &slow_machines_before_1_34()
}

/// At its own pace, an emulated API server cannot take on a running cluster and answer in time.
fn launch(lab: &Lab, image: &Path) -> Result<Guest> {
    let launch = Launch {
        image: Some(image.into()),
        ..Launch::from_image("control-plane", 'a')
    };
    Guest::launch(lab, launch.without_cloud_init().slowed(lab, 2.0)?)
}

fn boot(lab: &Lab) -> Result<Cluster> {
    lab.registry.stop();
    let registry = Registry::private(&lab.place)?;
    registry.push(&lab.place, &format!("{FOLDER}/"), &containers::of_kubernetes()?)?;
    lab.cloud.lock().destroy_events_volumes();
    let image = lab.image_with_kubernetes(OLDEST_KUBERNETES)?;
    let node = start(lab, &config(registry.name()), || Ok(vec![launch(lab, &image)?]))?.remove(0);
    Ok(Cluster { node, image, registry })
}

fn etcd_volume(lab: &Lab) -> VolumeId {
    lab.cloud.lock().volume_of("main", 'a')
}

/// By the agent's word, and by the API server's.
fn is_ready(lab: &Lab, node: &Guest) -> Result<()> {
    node.converges()?;
    lab.use_api_of(node)?;
    eventually(PATIENCE, "a Ready Node", || ready_node(lab, node).map(drop))
}

fn comes_up(lab: &Lab, Cluster { node, .. }: &mut Cluster) -> Result<()> {
    is_ready(lab, node)?;
    let version = lab.kubectl("get --raw /version").text()?;
    ensure!(version.contains(&format!("v{OLDEST_KUBERNETES}")), "{version}");
    for add_on in ["daemonset/kube-proxy", "deployment/coredns"] {
        eventually(PATIENCE, add_on, || {
            lab.kubectl(&format!("-n kube-system rollout status {add_on} --timeout 60s"))
                .text()
        })?;
    }
    // They have shown that their image can be pulled, and would slow down every later scenario.
    lab.kubectl("-n kube-system scale deployment/coredns --replicas 0")
        .text()
        .map(drop)
}

/// Lets `harm_and_wait` work while a client writes. The same agent must then have a ready node, with every write.
fn survives(lab: &Lab, node: &Guest, name: &str, harm_and_wait: impl FnOnce() -> Result<()>) -> Result<()> {
    const QUIET_WRITING: Duration = Duration::from_secs(10);
    is_ready(lab, node)?;
    let etcd = Etcd::new(lab)?;
    let pid = agent_pid(node)?;
    let written = etcd.writing_during(lab, name, || {
        std::thread::sleep(QUIET_WRITING);
        let harmed = Instant::now();
        harm_and_wait()?;
        eventually(PATIENCE, "a write", || etcd.put(node.address, "healed"))?;
        is_ready(lab, node)?;
        println!("       it was ready again after {}s", harmed.elapsed().as_secs());
        std::thread::sleep(QUIET_WRITING);
        Ok(())
    })?;
    ensure_eq!(written.difference(&etcd.keys(node.address)?).count(), 0);
    println!("       {} writes were acknowledged meanwhile", written.len());
    ensure_eq!(agent_pid(node)?, pid);
    // The database that etcd has open is the one on the volume, where the host has that mounted.
    let volume = etcd_volume(lab);
    let path = paths::mount_point(&volume);
    ensure_eq!(
        node.sh(&format!("lsblk -nro SERIAL $(findmnt -no SOURCE {path})"))?,
        volume.serial()
    );
    node.sh(&format!(
        "for file in /proc/$(pgrep -x etcd)/fd/*; do [ $file -ef {path}/etcd/data/member/snap/db ] && exit 0; done; false"
    ))
    .map(drop)
}

/// etcd's pod keeps a mount of its own, so the disk stays busy.
fn unmounted(lab: &Lab, node: &Guest, umount: &str) -> Result<()> {
    let path = paths::mount_point(&etcd_volume(lab));
    survives(lab, node, umount, || {
        // Without --lazy it fails while the agent happens to be looking.
        eventually(30, umount, || node.sh(&format!("{umount} {path}")))?;
        eventually(PATIENCE, "the mount", || {
            node.sh(&format!("mountpoint {path}")).map(drop)
        })
    })
}

fn read_only(lab: &Lab, Cluster { node, .. }: &mut Cluster) -> Result<()> {
    let path = paths::mount_point(&etcd_volume(lab));
    survives(lab, node, "read-only", || {
        let device = node.sh(&format!("findmnt -no SOURCE {path}"))?;
        node.sh(&format!(
            "mount -o remount,errors=remount-ro {path}
             echo lab > /sys/fs/ext4/$(basename {device})/trigger_fs_error; not touch {path}/etcd/."
        ))?;
        // That directory exists only on the volume.
        eventually(PATIENCE, "the repair", || node.sh(&format!("touch {path}/etcd/.")))?;
        // Only a check takes the error out of the superblock.
        node.sh(&format!("dumpe2fs -h {device} | grep 'Filesystem state: *clean$'"))
            .map(drop)
    })
}

/// EC2 reboots an instance in this way, and goes on calling it `running`.
fn power_button(lab: &Lab, Cluster { node, .. }: &mut Cluster) -> Result<()> {
    is_ready(lab, node)?;
    let etcd = Etcd::new(lab)?;
    etcd.put(node.address, "before-the-button")?;
    let keys = etcd.keys(node.address)?;
    let (id, address) = (node.id.clone(), node.address.to_string());
    let keeps_the_slot = || {
        let volume = etcd_volume(lab);
        let mut cloud = lab.cloud.lock();
        ensure!(cloud.ec2.plugged(&id).contains_key(&volume), "the volume is detached");
        ensure_eq!(cloud.faults.count("ec2:DetachVolume"), 0);
        for name in ["api", "etcd-a"].map(example::record) {
            ensure_eq!(cloud.route53.first_zone().listed(&name, "A"), [address.as_str()]);
        }
        Ok(())
    };

    node.press_power_button()?;
    keeps_the_slot()?;

    lab.cloud.lock().faults.inject("", Effect::Drop(Step::Reply));
    node.power_on(lab)?;
    // With AWS cut off there is rightly a warning, so readiness is all that is asked.
    node.until("readiness", |status| status.ready)?;
    let boot_id = node.sh("cat /proc/sys/kernel/random/boot_id")?;
    eventually(PATIENCE, "the Node of this boot", || {
        ensure_eq!(ready_node(lab, node)?["status"]["nodeInfo"]["bootID"], boot_id);
        Ok(())
    })?;
    ensure_eq!(etcd.keys(node.address)?, keys);
    lab.cloud.lock().faults.clear();
    keeps_the_slot()
}

fn restore(lab: &Lab, Cluster { node, image, registry }: &mut Cluster) -> Result<()> {
    is_ready(lab, node)?;
    let identity = "configmap/precious -o jsonpath={.metadata.uid}";
    lab.kubectl("create secret generic precious --from-literal=key=the-secrets-value")
        .text()?;
    lab.kubectl("create configmap precious --from-literal=key=the-plain-value")
        .text()?;
    let precious = lab.kubectl(&format!("get {identity}")).text()?;
    // One may be under way. Of two newer ones, the second began after the write.
    let backups = || anyhow::Ok(lab.agent("cluster backups").text()?.lines().count());
    let earlier = backups()?;
    eventually(PATIENCE, "two new backups", || {
        ensure!(backups()? >= earlier + 2, "there are fewer");
        Ok(())
    })?;
    // The ConfigMap, which was written later, shows that the search would find a value.
    let data = format!("{}/etcd/data", paths::mount_point(&etcd_volume(lab)));
    node.sh(&format!(
        "grep -rq the-plain-value {data}; not grep -r the-secrets-value {data}"
    ))?;
    let newest = lab.agent("cluster backups").text()?;
    let newest = newest.split_whitespace().last().context("no backup")?;
    let backup = lab.cloud.lock().stored(newest).context("no backup")?;
    ensure!(backup.contains("the-plain-value") && !backup.contains("the-secrets-value"));

    node.terminate(lab)?;
    let lost = lab.cloud.lock().renew_volume("main", 'a');
    lab.cloud.lock().ec2.delete(&lost);
    lab.agent("cluster restore --yes").text()?;
    *node = launch(lab, image)?;
    lab.dns.flush_cache()?;
    is_ready(lab, node)?;
    ensure_eq!(lab.kubectl(&format!("get {identity}")).text()?, precious);
    ensure_eq!(protections::secret(lab, "precious")?, "the-secrets-value");

    // The restore comes before etcd's pod, so kubelet cannot have pulled the image for it.
    let asker = node.sh(&format!("grep -m 1 /{FOLDER}/etcd /run/asked-for-logins"))?;
    ensure!(!asker.starts_with("kubelet"), "{asker}");
    let requests = registry.requests_from(&lab.place, node.address)?;
    let is_for_etcd = |request: &&String| request.contains(&format!("/v2/{FOLDER}/etcd/manifests/"));
    for status in [401, 200] {
        let mut for_etcd = requests.iter().filter(is_for_etcd);
        for_etcd
            .find(|request| request.contains(&format!("\" {status} ")))
            .with_context(|| format!("the registry never answered {status} for etcd's image"))?;
    }
    Ok(())
}
