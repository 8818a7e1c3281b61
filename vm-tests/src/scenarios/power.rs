//! Power cuts at random moments of a first boot. Each starts from a snapshot taken just before the agent does.

use super::cluster::{SLOW_MACHINES, start};
use super::member::ready_node;
use super::{Suite, ensure_eq};
use crate::harness::process::{Run, eventually};
use crate::harness::setup::containers::{PAUSE_IMAGE, etcd_image};
use crate::lab::Lab;
use crate::lab::etcd::Etcd;
use crate::lab::guest::{Guest, Launch, PATIENCE, disks};
use agent_ports::names::VolumeId;
use agent_ports::superblock;
use agent_sim::example;
use anyhow::{Result, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::time::{Duration, Instant};

pub const JOINING: Suite = Suite {
    name: "power-cuts-joining",
    by_default: false,
    boot: |lab| {
        lab.cloud
            .lock()
            .edit_config("[etcd.events]", "[etcd.events]\nfilesystem = \"xfs\"");
        saved(lab, launch(lab, "control-plane")?)
    },
    scenarios: &[("twenty-cuts-while-joining", |lab, guest| {
        Cuts::new(lab, guest, &["main", "events"]).run(20)
    })],
};

pub const CLOUD_INIT: Suite = Suite {
    name: "power-cuts-cloud-init",
    by_default: false,
    boot: launch_as_the_readme_does,
    scenarios: &[("cuts-in-each-stage-of-cloud-init", cloud_init_is_cut_short)],
};

/// With the unit enabled, as the package leaves it.
fn launch_as_the_readme_does(lab: &Lab) -> Result<Guest> {
    let launch = Launch {
        unit_enabled: true,
        can_be_saved: true,
        ..Launch::by_cloud_config("nodes")
    };
    Guest::launch(lab, launch)
}

/// cloud-init notes a step as done before it does it, and never does it again. Each of these notes is synced, and the power
/// is cut as soon as it is there.
fn cloud_init_is_cut_short(lab: &Lab, guest: &mut Guest) -> Result<()> {
    let notes = [
        "obj.pkl",
        "sem/config_write_files",
        "sem/config_runcmd",
        "sem/config_scripts_user",
    ];
    for (number, note) in notes.into_iter().enumerate() {
        if number > 0 {
            guest.terminate(lab)?;
            *guest = launch_as_the_readme_does(lab)?;
        }
        guest.await_shell()?;
        let note = format!("/var/lib/cloud/instance/{note}");
        guest.sh(&format!(
            "until [ -e {note} ]; do sleep 0.05; done; sync {note} $(dirname {note})/."
        ))?;
        if note.ends_with("scripts_user") {
            // A cut leaves this by chance, once cloud-init's note of the instance has reached the disk.
            guest.sh(
                "truncate -s 0 /etc/systemd/network/*cloud-init*; sync /etc/systemd/network/* /var/lib/cloud/data/*",
            )?;
        }
        guest.cut_power()?;
        guest.power_on(lab)?;
        guest.converges()?;
        eventually(PATIENCE, "a Ready Node", || ready_node(lab, guest))?;
        let left = guest.sh("cat /etc/bootstrap-agent/agent.toml 2> /dev/null | wc -c || true")?;
        println!("       cut at {note}: Ready, with a boot config of {left} bytes");
    }
    Ok(())
}

pub const FOUNDING: Suite<Vec<Guest>> = Suite {
    name: "power-cuts-founding",
    by_default: false,
    boot: |lab| {
        let config = example::with_dedicated_etcd().replace(r#"["a", "b", "c"]"#, r#"["a"]"#) + SLOW_MACHINES;
        let guest = start(lab, &config, || Ok(vec![launch(lab, "etcd")?]))?.remove(0);
        // containerd does not sync what it unpacks, and these cuts are to test the agent.
        guest.pull(PAUSE_IMAGE)?;
        guest.pull(&etcd_image()?)?;
        Ok(vec![saved(lab, guest)?])
    },
    scenarios: &[("ten-cuts-while-founding", |lab, guests| {
        Cuts::new(lab, &mut guests[0], &["main"]).run(10)
    })],
};

/// Once a second, a file on each volume. It is named on the console when it is safe on the disk.
const WRITER: &str = r#"while sleep 1; do for volume in /mnt/master-*; do
  mountpoint -q $volume && file=$volume/kept-$((n += 1)) && echo $file > $file && sync $file $volume && echo "stored $file;" > /dev/console
done; done"#;

fn launch(lab: &Lab, group: &str) -> Result<Guest> {
    let user_data = example::user_data(group).split("runcmd:").next().map(Vec::from);
    Guest::launch(
        lab,
        Launch {
            user_data,
            can_be_saved: true,
            ..Launch::default()
        },
    )
}

/// What the boot so far has written is synced, but for the boot config, so that a cut tests the agent and not the image.
fn saved(lab: &Lab, mut guest: Guest) -> Result<Guest> {
    eventually(PATIENCE, "the end of cloud-init", || {
        guest.sh("test -e /run/cloud-init/result.json")
    })?;
    guest.sh("cd /etc/bootstrap-agent; mv agent.toml /run; sync")?;
    guest.save(lab).map(|()| guest)
}

struct Cuts<'a> {
    lab: &'a Lab<'a>,
    guest: &'a mut Guest,
    etcd_clusters: &'a [&'a str],
    store: BTreeMap<String, Vec<u8>>,
    volumes: Vec<VolumeId>,
}

enum Moment {
    After(Duration),
    AfterConverging(Duration),
    /// After the first write to one of the volumes.
    IntoTheFormat(usize, Duration),
}

impl<'a> Cuts<'a> {
    fn new(lab: &'a Lab, guest: &'a mut Guest, etcd_clusters: &'a [&'a str]) -> Self {
        Self {
            store: lab.cloud.lock().objects.clone(),
            lab,
            guest,
            etcd_clusters,
            volumes: Vec::new(),
        }
    }

    fn run(mut self, count: usize) -> Result<()> {
        let (mut random, mut cut_short, mut kept) = (fastrand::Rng::with_seed(1), 0, 0);
        let (whole_boot, _) = self.first_boot(&Moment::AfterConverging(Duration::ZERO))?;
        for number in 0..count {
            // A format is too short for chance alone to hit. The other cuts are spread over the boot and a little beyond.
            let share = 1.4 * (number as f64 + random.f64()) / count as f64;
            let moment = match number % 3 {
                0 => Moment::IntoTheFormat(
                    number % self.etcd_clusters.len(),
                    Duration::from_millis(random.u64(..150)),
                ),
                _ if share < 1.0 => Moment::After(whole_boot.mul_f64(share)),
                // On a machine that has got busier, no fixed time is sure to come after the first write.
                _ => Moment::AfterConverging(whole_boot.mul_f64(share - 1.0)),
            };
            let (lasted, data) = self.first_boot(&moment)?;
            let half_made = self.half_made()?;
            self.recovers(&data)?;
            println!(
                "       cut at {:4.1}s of {whole_boot:.0?}: {half_made} formats cut short, {} writes kept",
                lasted.as_secs_f64(),
                data.len()
            );
            (cut_short, kept) = (cut_short + half_made, kept + data.len());
        }
        ensure!(
            cut_short > 0 && kept > 0,
            "no cut fell into a format, or none came after a write"
        );
        Ok(())
    }

    /// The cloud and the cluster forget the last trial.
    fn reset(&mut self) -> Result<()> {
        self.guest.cut_power()?;
        if self.lab.control_plane.is_some() {
            self.lab
                .kubectl(&format!("delete node {} --ignore-not-found", self.guest.id))
                .text()?;
        }
        let mut cloud = self.lab.cloud.lock();
        cloud.objects = self.store.clone();
        for (prefix, kind) in ["etcd-a", "etcd-events-a"]
            .into_iter()
            .flat_map(|prefix| [(prefix, "A"), (prefix, "TXT")])
        {
            cloud.route53.first_zone().remove(&example::record(prefix), kind);
        }
        self.etcd_clusters
            .iter()
            .for_each(|cluster| cloud.destroy_volume(cluster, 'a'));
        let new = self
            .etcd_clusters
            .iter()
            .map(|cluster| cloud.create_volume(cluster, 'a', 'a'))
            .collect();
        drop(cloud);
        for old in std::mem::replace(&mut self.volumes, new) {
            std::fs::remove_file(disks::file(&self.lab.place.directory, &old)?)?;
        }
        self.lab.dns.flush_cache()
    }

    /// Returns how long it lasted, and the files or keys whose writing was acknowledged.
    fn first_boot(&mut self, moment: &Moment) -> Result<(Duration, BTreeSet<String>)> {
        self.reset()?;
        let (lab, mut lasted) = (self.lab, Duration::ZERO);
        let files = self
            .volumes
            .iter()
            .map(|volume| disks::file(&lab.place.directory, volume))
            .collect::<Result<Vec<_>>>()?;
        self.guest.restore(lab)?;
        let writer = if lab.control_plane.is_some() { WRITER } else { "true" };
        self.guest.sh(&format!(
            "cp /run/agent.toml /etc/bootstrap-agent; (set +e; {writer}) &> /dev/null &
             systemctl start --no-block bootstrap-agent"
        ))?;
        let mut boot = || {
            let started = Instant::now();
            match moment {
                Moment::After(time) => std::thread::sleep(*time),
                Moment::AfterConverging(time) => self.guest.converges().map(|_| std::thread::sleep(*time))?,
                Moment::IntoTheFormat(volume, time) => {
                    while !disks::is_written(&files[*volume])? {
                        ensure!(started.elapsed().as_secs() < PATIENCE, "no format began");
                        std::thread::sleep(Duration::from_millis(2));
                    }
                    std::thread::sleep(*time);
                }
            }
            lasted = started.elapsed();
            self.guest.cut_power()
        };
        let data = match lab.control_plane {
            None => Etcd::new(lab)?.acknowledged_during(lab, "cut", boot)?,
            Some(_) => {
                boot()?;
                let console = self.guest.console()?;
                console
                    .split("stored ")
                    .skip(1)
                    .filter_map(|rest| Some(rest.split_once(';')?.0.into()))
                    .collect()
            }
        };
        Ok((lasted, data))
    }

    /// How many volumes have been written to, and hold no finished filesystem.
    fn half_made(&self) -> Result<usize> {
        let mut count = 0;
        for volume in &self.volumes {
            let (file, mut start) = (disks::file(&self.lab.place.directory, volume)?, [0; 512]);
            std::fs::File::open(&file)?.read_exact(&mut start)?;
            let kind = self
                .lab
                .place
                .tool(&format!("blkid -p -o value -s TYPE /run/disks/{volume}.img"))
                .text();
            let is_whole = kind.is_ok_and(|kind| !kind.is_empty()) && !superblock::is_unfinished(&start);
            count += usize::from(disks::is_written(&file)? && !is_whole);
        }
        Ok(count)
    }

    /// cloud-init has nothing left to do, and would double the time.
    fn recovers(&mut self, data: &BTreeSet<String>) -> Result<()> {
        self.guest
            .power_on_with(self.lab, "systemd.wants=bootstrap-agent.service cloud-init=disabled")?;
        self.guest.converges()?;
        ensure_eq!(
            self.guest.sh("grep -c /mnt/master- /proc/1/mountinfo")?,
            self.volumes.len().to_string()
        );
        if self.lab.control_plane.is_none() {
            let etcd = Etcd::new(self.lab)?;
            ensure_eq!(data.difference(&etcd.keys(self.guest.address)?).count(), 0);
            return etcd.put(self.guest.address, "after").map(drop);
        }
        let files = Vec::from_iter(data.iter().map(String::as_str));
        ensure_eq!(
            self.guest.sh(&format!("cat /dev/null {}", files.join(" ")))?,
            files.join("\n")
        );
        ready_node(self.lab, self.guest).map(drop)
    }
}
