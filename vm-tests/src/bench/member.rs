//! How soon a waiting instance goes on once the obstacle is gone.

use super::figures::Seconds;
use super::snapshot::booted;
use super::{copy_of, time_until};
use crate::harness::addresses::GATEWAY;
use crate::harness::setup::containers::{PAUSE_IMAGE, etcd_image};
use crate::lab::Lab;
use crate::lab::etcd::Etcd;
use crate::lab::guest::{Guest, Launch};
use crate::scenarios::cluster::{SLOW_MACHINES, start};
use agent_model::finding::Code;
use agent_model::status::State;
use agent_ports::names::VolumeId;
use agent_ports::paths;
use agent_sim::example;
use anyhow::{Context, Result, anyhow, ensure};
use std::net::TcpStream;
use std::time::Duration;

/// The cheap measures are taken this many times a round, since they depend on where the agent is in its sleep.
const SAMPLES: u8 = 5;

/// Long enough for the agent to have slowed to its steady pace, and ending at no fixed point of that.
fn hold(random: &mut fastrand::Rng) {
    std::thread::sleep(Duration::from_millis(random.u64(8000..14000)));
}

fn time_to_call(lab: &Lab, action: &str) -> Result<f64> {
    lab.cloud.lock().faults.calls.clear();
    time_until(action, || {
        (lab.cloud.lock().faults.count(action) > 0)
            .then_some(())
            .context("there was no call")
    })
}

pub fn from_allowed_config(lab: &Lab, rounds: u8) -> Result<()> {
    let (mut random, mut seconds) = (fastrand::Rng::with_seed(1), Seconds::default());
    // With no group of this name, the agent gets no further than the config.
    let guest = booted(lab, Launch::from_image("nobody", 'a'))?;
    for _ in 0..rounds * SAMPLES {
        lab.cloud
            .lock()
            .faults
            .refuse("s3:GetObject", 403, "AccessDenied", "Access Denied");
        guest.sh("systemctl restart bootstrap-agent")?;
        time_to_call(lab, "s3:GetObject")?;
        hold(&mut random);
        lab.cloud.lock().faults.clear();
        seconds.add(time_to_call(lab, "s3:GetObject")?);
    }
    seconds.print_against("Config allowed, to its fetch", 2.0);
    Ok(())
}

/// What an operator would write who knew the volume and the moment, and had the member's files at hand.
fn by_script(guest: &Guest, volume: &VolumeId) -> String {
    let (instance, serial, path) = (&guest.id, volume.serial(), paths::mount_point(volume));
    format!(
        "curl -sSf --aws-sigv4 aws:amz:us-west-2:ec2 --user {instance}:lab http://{GATEWAY}:4566/ \
           -d 'Action=AttachVolume&VolumeId={volume}&InstanceId={instance}&Device=/dev/xvdca'
         until disk=$(ls /dev/disk/by-id/*{serial}); do sleep 0.1; done
         mkdir -p {path}; mount $disk {path}; mv /run/etcd-main.yaml {}",
        paths::STATIC_PODS
    )
}

/// From the kernel's event for the disk to its report of the mount, by the guest's clock.
fn disk_to_mount(guest: &Guest) -> Result<f64> {
    let times = guest.sh(r"sed -n 's/^KERNEL\[\(.*\)\] add .*nvme.*/\1/p' /run/events | tail -n 1
        dmesg | sed -n 's/^\[ *\(.*\)\] EXT4-fs (nvme.* mounted filesystem.*/\1/p' | tail -n 1")?;
    let (shown, mounted) = times.split_once('\n').context("the guest saw no disk, or no mount")?;
    Ok(mounted.parse::<f64>()? - shown.parse::<f64>()?)
}

/// Every run starts from one snapshot of an instance that waits for the slot of a cluster of one.
pub fn from_free_volume(lab: &Lab, rounds: u8) -> Result<()> {
    let config = example::with_dedicated_etcd().replace(r#"["a", "b", "c"]"#, r#"["a"]"#) + SLOW_MACHINES;
    let launch = |can_be_saved| {
        Guest::launch(
            lab,
            Launch {
                can_be_saved,
                ..Launch::from_image("etcd", 'a')
            }
            .without_cloud_init(),
        )
    };
    let mut founder = start(lab, &config, || Ok(vec![launch(false)?]))?.remove(0);
    founder.converges()?;
    founder.cut_power()?;
    let (etcd, volume) = (Etcd::new(lab)?, lab.cloud.lock().volume_of("main", 'a'));
    let mut guest = launch(true)?;
    guest.until("kubelet", |status| {
        status
            .phases
            .iter()
            .any(|phase| phase.name == "kubelet" && phase.state == State::Ready)
    })?;
    guest.names(Code::NoFreeSlot, &[&founder.id])?;
    guest.pull(PAUSE_IMAGE)?;
    guest.pull(&etcd_image()?)?;
    guest.sh("stdbuf -oL udevadm monitor --kernel --subsystem-match block &> /run/events &")?;
    guest.save(lab)?;

    let mut random = fastrand::Rng::with_seed(1);
    let mut wait_again = |guest: &mut Guest, preparation: &str| {
        guest.cut_power()?;
        let mut cloud = lab.cloud.lock();
        cloud.ec2.release(&volume);
        cloud
            .attach(&volume, &founder.id, "/dev/xvdca")
            .map_err(|error| anyhow!(error.message))?;
        drop(cloud);
        guest.restore(lab)?;
        guest.sh(preparation).map(|_| hold(&mut random))
    };
    let time_to_health = |guest: &Guest| {
        time_until("etcd", || {
            TcpStream::connect((guest.address, 2379))?;
            etcd.put(guest.address, "healthy")
        })
    };
    let [mut agent, mut floor, mut noticed, mut mount, mut bare_mount]: [Seconds; 5] = Default::default();
    for _ in 0..rounds {
        wait_again(&mut guest, "true")?;
        lab.cloud.lock().ec2.release(&volume);
        let attached_after = time_to_call(lab, "ec2:AttachVolume")?;
        agent.add(attached_after + time_to_health(&guest)?);
        noticed.add(attached_after);
        mount.add(disk_to_mount(&guest)?);
        std::fs::write(
            lab.place.path("profile.txt"),
            guest.sh("journalctl -o short-monotonic -n 300")?,
        )?;
        let files = copy_of(&guest, "etc/kubernetes/{etcd-hosts,manifests,pki}")?;

        let aside = format!(
            "pkill -STOP -x kubelet\n{files}\nmv {}/etcd-main.yaml /run",
            paths::STATIC_PODS
        );
        wait_again(
            &mut guest,
            &format!("systemctl stop bootstrap-agent; {aside}; pkill -CONT -x kubelet"),
        )?;
        lab.cloud.lock().ec2.release(&volume);
        let scripted = time_until("the script", || guest.sh(&by_script(&guest, &volume)))?;
        floor.add(scripted + time_to_health(&guest)?);
        bare_mount.add(disk_to_mount(&guest)?);
    }

    // For more samples of the first step alone, the volume is taken back before the agent gets it.
    lab.cloud
        .lock()
        .faults
        .refuse("ec2:AttachVolume", 400, "VolumeInUse", "in use");
    wait_again(&mut guest, "systemctl restart bootstrap-agent")?;
    for _ in 0..rounds * (SAMPLES - 1) {
        hold(&mut fastrand::Rng::new());
        lab.cloud.lock().ec2.release(&volume);
        noticed.add(time_to_call(lab, "ec2:AttachVolume")?);
        ensure!(
            lab.cloud.lock().attach(&volume, &founder.id, "/dev/xvdca").is_ok(),
            "the volume is not free"
        );
    }
    noticed.print_against("Volume free, to the attach", 2.0);
    mount.print("Disk shown, to checked and mounted");
    bare_mount.print("The same by script, with no check");
    floor.print("A script, from a free volume");
    agent.print("Volume free, to a write in etcd");
    agent.print_ratio("the script", &floor, 1.2);
    Ok(())
}
