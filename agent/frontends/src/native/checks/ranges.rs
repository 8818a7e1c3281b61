//! The sizes of the ranges for services and pods, on a control plane that the agent runs.

use super::Checker;
use crate::native::programs;
use crate::native::{CniMode, Role};
use ipnet::IpNet;

/// kubeadm wants room for 10 services and 14 pods.
const FEWEST_HOST_BITS: u8 = 4;
const MOST_HOST_BITS_OF_SERVICES: u8 = 20;
/// kubeadm divides `pod_cidr` among at most 65,536 nodes.
const MOST_NODE_BITS: u8 = 16;

const MASK: &str = "node-cidr-mask-size";
const IPV4_MASK: &str = "node-cidr-mask-size-ipv4";
const IPV6_MASK: &str = "node-cidr-mask-size-ipv6";

impl Checker<'_> {
    pub(super) fn ranges(&mut self) {
        let cluster = &self.config.cluster;
        if self.config.is_managed() == Some(false) {
            return;
        }
        for range in cluster.service_cidr.iter() {
            let widest = range.max_prefix_len() - MOST_HOST_BITS_OF_SERVICES;
            self.width("service_cidr", range, widest, narrowest(range), "");
        }
        let is_divided = self.controller_manager_flag("allocate-node-cidrs") != Some("false");
        if is_divided && !self.mask_flags_agree() {
            return;
        }
        for range in cluster.pod_cidr.iter().flat_map(|cidrs| cidrs.iter()) {
            if is_divided {
                self.divided_range(range);
            } else {
                self.width("pod_cidr", range, 0, narrowest(range), "");
            }
        }
    }

    /// The controller manager exits at a mask for a family that pods lack, and at the older flag beside the newer ones.
    fn mask_flags_agree(&mut self) -> bool {
        let ranges = Vec::from_iter(self.config.cluster.pod_cidr.iter().flat_map(|cidrs| cidrs.iter()));
        let has_family = |is_ipv4| ranges.is_empty() || ranges.iter().any(|range| range.addr().is_ipv4() == is_ipv4);
        let is_set = |flag| self.controller_manager_flag(flag).is_some_and(|mask| mask != "0");
        let (flag, advice) = if is_set(MASK) && (ranges.len() > 1 || is_set(IPV4_MASK) || is_set(IPV6_MASK)) {
            (MASK, format!("use only `{IPV4_MASK}` and `{IPV6_MASK}`"))
        } else if is_set(IPV4_MASK) && !has_family(true) {
            (IPV4_MASK, "remove it: `pod_cidr` has no IPv4 range".into())
        } else if is_set(IPV6_MASK) && !has_family(false) {
            (IPV6_MASK, "remove it: `pod_cidr` has no IPv6 range".into())
        } else {
            return true;
        };
        let path = ["control_plane", "controller_manager_flags", flag];
        self.refusal(&path, "kube-controller-manager cannot use this flag here", &advice);
        false
    }

    fn divided_range(&mut self, range: IpNet) {
        let (flag, usual) = match range {
            IpNet::V4(_) => (IPV4_MASK, 24),
            IpNet::V6(_) => (IPV6_MASK, 64),
        };
        let Some(mask) = self.node_mask(flag, range, usual) else {
            return;
        };
        let remark = format!(", since each node gets a /{mask}; the controller manager's `{flag}` changes that");
        let widest = mask.saturating_sub(MOST_NODE_BITS);
        if self.width("pod_cidr", range, widest, mask.min(narrowest(range)), &remark)
            // kubeadm does not read this older flag, but the controller manager does.
            && let Some(mask) = self.node_mask(MASK, range, mask)
        {
            self.room_for_nodes(range, mask);
        }
    }

    /// Whether kubeadm takes the range.
    fn width(&mut self, key: &str, range: IpNet, widest: u8, narrowest: u8, remark: &str) -> bool {
        let fits = (widest..=narrowest).contains(&range.prefix_len());
        if !fits {
            let size = if range.prefix_len() < widest { "large" } else { "small" };
            let advice = format!("use a range from /{widest} to /{narrowest}{remark}");
            self.refusal(&["cluster", key], format!("{range} is too {size} for kubeadm"), &advice);
        }
        fits
    }

    fn node_mask(&mut self, flag: &str, range: IpNet, usual: u8) -> Option<u8> {
        let Some(value) = self.controller_manager_flag(flag) else {
            return Some(usual);
        };
        let mask = value.parse().ok().filter(|mask| *mask <= range.max_prefix_len());
        if mask.is_none() {
            let advice = format!("write a number up to {}", range.max_prefix_len());
            let path = ["control_plane", "controller_manager_flags", flag];
            self.refusal(&path, "this is not the length of a prefix", &advice);
        }
        mask
    }

    fn room_for_nodes(&mut self, range: IpNet, mask: u8) {
        let groups = self.config.groups.values().filter(|group| group.role != Role::Etcd);
        let nodes: u64 = groups.filter_map(|group| group.instances).map(u64::from).sum();
        let node_bits = mask.checked_sub(range.prefix_len());
        let room = node_bits.map_or(0, |bits| 2_u64.saturating_pow(bits.into()));
        let allocates = self
            .controller_manager_flag("allocate-node-cidrs")
            .and_then(programs::boolean);
        if nodes.max(1) <= room || allocates == Some(false) {
            return;
        }
        let message = format!("{range} has a /{mask} for {room} nodes, and the groups have {nodes} instances");
        let advice = "use a larger range";
        // An add-on may give pods their addresses from elsewhere.
        if matches!(self.config.cni.mode, CniMode::Bridge | CniMode::Ptp) {
            self.refusal(&["cluster", "pod_cidr"], message, advice);
        } else {
            self.warning(&["cluster", "pod_cidr"], message, advice);
        }
    }

    fn controller_manager_flag(&self, name: &str) -> Option<&str> {
        let flags = &self.config.control_plane.controller_manager_flags;
        flags.get(name)?.0.last().map(String::as_str)
    }
}

fn narrowest(range: IpNet) -> u8 {
    range.max_prefix_len() - FEWEST_HOST_BITS
}
