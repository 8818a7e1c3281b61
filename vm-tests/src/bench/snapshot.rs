//! The guests from which the sides of a comparison start.

use crate::harness::process::eventually;
use crate::lab::Lab;
use crate::lab::guest::{Guest, Launch, PATIENCE};
use anyhow::Result;

/// A guest that has finished booting, and whose agent is not running.
pub fn booted(lab: &Lab, launch: Launch) -> Result<Guest> {
    let launch = Launch {
        unit_enabled: false,
        ..launch
    };
    let guest = Guest::launch(lab, launch.without_cloud_init())?;
    eventually(PATIENCE, "the boot", || {
        guest.sh("systemctl is-active multi-user.target")
    })?;
    Ok(guest)
}

/// The same, after the last step of baking an image. No side is to find its programs in memory for that.
pub fn prepared(lab: &Lab, launch: Launch) -> Result<Guest> {
    let guest = booted(lab, launch)?;
    guest.sh("agent prepare-image --configure-containerd; sync; echo 3 > /proc/sys/vm/drop_caches")?;
    Ok(guest)
}

/// A prepared guest that can be put back as it was.
pub struct Snapshot<'a> {
    lab: &'a Lab<'a>,
    pub guest: Guest,
}

impl<'a> Snapshot<'a> {
    pub fn take(lab: &'a Lab<'a>, group: &str, cpus: u8) -> Result<Self> {
        let launch = Launch {
            can_be_saved: true,
            cpus,
            ..Launch::from_image(group, 'a')
        };
        let mut guest = prepared(lab, launch)?;
        guest.save(lab)?;
        Ok(Self { lab, guest })
    }

    /// Puts the guest back, and gives it a script for [`Self::begin`].
    pub fn rewind(&mut self, script: &str) -> Result<()> {
        self.guest.cut_power()?;
        self.guest.restore(self.lab)?;
        let saving = format!("cat > /run/begin <<'SCRIPT'\n{script}\nSCRIPT");
        self.guest.sh(&saving).map(drop)
    }

    pub fn begin(&self) -> Result<()> {
        self.guest.sh("bash -e /run/begin &> /dev/console &").map(drop)
    }

    /// Keeps the agent's timings and the journal among the run's logs. The node need not be ready yet.
    pub fn save_profile(&self, name: &str) -> Result<()> {
        let profile = self.guest.sh("agent status --timings || [ $? = 1 ]
            journalctl -o short-monotonic -u bootstrap-agent -u containerd -u kubelet -u init.scope")?;
        Ok(std::fs::write(self.lab.place.path(name), profile)?)
    }
}
