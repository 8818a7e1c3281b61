//! The CNI config.

use crate::file::File;
use crate::plan::Generated;
use crate::values::Conflist;
use agent_ports::{Content, paths};
use ipnet::IpNet;
use serde_json::json;

/// The newest version that both containerd 1.7 and 2.x speak.
pub const VERSION: &str = "1.0.0";

pub const BRIDGE: &str = "cni0";

pub fn generate(spec: &Generated, pod_cidrs: &[IpNet], mtu: u32) -> Conflist {
    let ranges: Vec<_> = pod_cidrs.iter().map(|cidr| json!([{ "subnet": cidr }])).collect();
    let everywhere = |cidr: &IpNet| json!({ "dst": if cidr.addr().is_ipv4() { "0.0.0.0/0" } else { "::/0" } });
    let routes: Vec<_> = pod_cidrs.iter().map(everywhere).collect();
    let kind = if spec.bridge { "bridge" } else { "ptp" };
    let mut plugin = json!({
        "type": kind,
        "mtu": mtu,
        "ipMasq": spec.masquerade,
        // Leases in /run end with the boot, as the pods do. On disk they would leak at each power cut.
        "ipam": { "type": "host-local", "ranges": ranges, "routes": routes, "dataDir": "/run/cni/networks" },
    });
    if spec.bridge {
        // A Node that registers anew may get another range, and forceAddress lets the bridge follow.
        crate::json::merge(
            &mut plugin,
            json!({ "bridge": BRIDGE, "isGateway": true, "hairpinMode": true, "forceAddress": true }),
        );
    }
    let portmap = json!({ "type": "portmap", "capabilities": { "portMappings": true } });
    Conflist {
        json: json!({ "cniVersion": VERSION, "name": "bootstrap-agent", "plugins": [plugin, portmap] }),
        version: VERSION.into(),
        plugins: [kind, "host-local", "portmap"].map(String::from).into(),
    }
}

pub fn file(conflist: &Conflist, mode: u32) -> File {
    File::new(paths::CNI_CONFIG, Content::new(format!("{:#}\n", conflist.json), mode))
}
