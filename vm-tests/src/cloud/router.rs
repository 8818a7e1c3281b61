//! The VPC's router: it carries pods' packets only along the route table, and only if no instance checks them.

use super::aws::SharedCloud;
use crate::harness::addresses::BRIDGE;
use crate::harness::process::{Run, command};
use anyhow::Result;
use std::collections::BTreeMap;
use std::time::Duration;

/// In the lab's own network namespace.
pub fn start(cloud: &SharedCloud) -> Result<()> {
    // The reverse-path filter drops what comes from a range that has no working route.
    for (setting, value) in [("forwarding", "1"), ("rp_filter", "1"), ("send_redirects", "0")] {
        for interface in ["all", BRIDGE] {
            std::fs::write(format!("/proc/sys/net/ipv4/conf/{interface}/{setting}"), value)?;
        }
    }
    let (cloud, mut installed) = (cloud.clone(), BTreeMap::new());
    std::thread::spawn(move || {
        loop {
            let wanted = cloud.lock().working_routes();
            let gone = installed
                .keys()
                .filter(|range| !wanted.contains_key(range))
                .map(|range| format!("route del {range}\n"));
            let batch: String = gone
                .chain(
                    wanted
                        .iter()
                        .map(|(range, via)| format!("route replace {range} via {via}\n")),
                )
                .collect();
            if wanted != installed
                && let Err(error) = command("ip", "-batch -").text_from(&batch)
            {
                return eprintln!("the router stopped: {error:#}");
            }
            installed = wanted;
            std::thread::sleep(Duration::from_millis(500));
        }
    });
    Ok(())
}
