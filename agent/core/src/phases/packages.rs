//! The distribution's packages. None is ever removed.

use crate::engine::{Next, Pace, Phase, PhaseId};
use crate::finding::{Code, Finding};
use crate::node::Packages;
use crate::ports::Ports;
use crate::text;
use std::{fmt, time::Duration};

pub struct PackagesPhase;

pub struct Install(Vec<String>);

impl fmt::Display for Install {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "install {}", text::list(&self.0))
    }
}

impl Phase for PackagesPhase {
    const ID: PhaseId = PhaseId::Packages;
    const PACE: Pace = Pace::SCARCE;
    const YIELDS_IN_A_FIGHT: bool = true;
    type In = Packages;
    type Seen = Vec<String>;
    type Act = Install;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, wanted: &Packages) -> Result<Vec<String>, Finding> {
        Ok(ports.host.missing_packages(wanted.manager, &wanted.names).await?)
    }

    fn decide(wanted: &Packages, missing: &Vec<String>) -> Next<Install, ()> {
        match missing.is_empty() {
            true => Next::Ready((), text::list(&wanted.names)),
            false => Next::act(Install(missing.clone())),
        }
    }

    async fn apply(&mut self, ports: &Ports, wanted: &Packages, act: &Install) -> Result<(), Finding> {
        let failed = |fault| Finding::new(Code::PackageNotInstalled, format!("cannot {act}")).with_fault(&fault);
        ports.host.install_packages(wanted.manager, &act.0).await.map_err(failed)
    }

    fn preview(_: &Packages, _: &Vec<String>) -> Option<()> {
        Some(())
    }

    fn rest(&self) -> Duration {
        Duration::from_secs(3600)
    }
}
