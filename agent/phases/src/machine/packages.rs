//! The distribution's packages. None is ever removed.

use agent_engine::{Info, Next, NodePhase, Pace, Phase};
use agent_model::finding::{Code, Finding};
use agent_model::plan::NodePlan;
use agent_model::plan::Packages;
use agent_model::text;
use agent_ports::Ports;
use std::sync::Arc;
use std::{fmt, time::Duration};

#[derive(Default)]
pub struct PackagesPhase;

pub struct Install(Vec<String>);

impl fmt::Display for Install {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "install {}", text::list(&self.0))
    }
}

impl NodePhase for PackagesPhase {
    type Reads = ();

    fn is_needed(node: &NodePlan) -> bool {
        node.machine.packages.is_some()
    }

    fn input(node: Arc<NodePlan>, (): Self::Reads) -> Option<Self::In> {
        node.machine.packages.clone()
    }
}

impl Phase for PackagesPhase {
    const INFO: Info = Info::new("packages", Pace::SCARCE).backs_off_on_conflict();
    type In = Packages;
    type Seen = Vec<String>;
    type Change = Install;
    type Out = ();

    async fn observe(&mut self, ports: &Ports, wanted: &Packages) -> Result<Vec<String>, Finding> {
        Ok(ports.host.missing_packages(wanted.manager, &wanted.names).await?)
    }

    fn decide(wanted: &Packages, missing: &Vec<String>) -> Next<Install, ()> {
        if !missing.is_empty() {
            return Next::change(Install(missing.clone()));
        }
        Next::Ready((), text::list(&wanted.names))
    }

    async fn apply(&mut self, ports: &Ports, wanted: &Packages, change: &Install) -> Result<(), Finding> {
        let failed = |fault| Finding::new(Code::PackageNotInstalled, format!("cannot {change}")).with_fault(&fault);
        ports
            .host
            .install_packages(wanted.manager, &change.0)
            .await
            .map_err(failed)
    }

    fn preview(_: &Packages, _: &Vec<String>) -> Option<()> {
        Some(())
    }

    fn recheck_after(&self) -> Duration {
        Duration::from_secs(3600)
    }
}
