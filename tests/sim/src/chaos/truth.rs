//! Whether a cluster is as it should be, by the world's own account and not by the agents'.

use super::{Life, Node, Shape};
use crate::{State, example};
use agent_ports::paths;
use std::collections::BTreeSet;

fn require(holds: bool, what: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(what()) }
}

impl Life {
    /// The first thing that is not so.
    pub(super) fn falsehood(&self) -> Option<String> {
        let state = &mut *self.world.lock();
        let mut check = || {
            for (index, node) in self.nodes.iter().enumerate() {
                machine(state, node)?;
                if self.shape.has_cluster_toml() {
                    own_files(state, node)?;
                }
                if self.has_hooks_and_extras() {
                    extras(state, node)?;
                }
                if self.has_node_records && node.group == "nodes" {
                    own_name(state, node)?;
                }
                if self.is_member(index) {
                    self.slot(state, node)?;
                }
            }
            if self.shape.is_managed() {
                self.cluster(state)
            } else {
                Ok(())
            }
        };
        check().err()
    }

    fn slot(&self, state: &mut State, Node { instance, zone, .. }: &Node) -> Result<(), String> {
        let (id, clusters) = (&instance.id, [("main", "etcd", 2379), ("events", "etcd-events", 2382)]);
        let address = state.cloud.instances[id].ipv4.to_string();
        for (etcd_cluster, prefix, port) in &clusters[..if self.shape == Shape::DedicatedEtcd { 1 } else { 2 }] {
            let (volume, name) = (
                state.cloud.volume_of(etcd_cluster, *zone),
                example::record(&format!("{prefix}-{zone}")),
            );
            require(state.machine(id).is_mounted(&volume), || {
                format!("{id} has not mounted {volume}")
            })?;
            let platter = state.platter(&volume);
            require(platter.grown_by == platter.enlarged_by, || {
                format!("{volume} has outgrown its filesystem")
            })?;
            let served = state
                .cloud
                .route53
                .first_zone()
                .served(&name, "A")
                .unwrap_or_default()
                .1;
            require(served == [address.clone()], || format!("{name} leads to {served:?}"))?;
            let member = state.machine(id).etcd_on(*port).cloned();
            let serves = self.shape == Shape::Joined || member.is_some_and(|it| state.has_quorum(id, &it));
            require(serves, || format!("{id} has no quorum in {etcd_cluster}"))?;
        }
        Ok(())
    }

    /// Nothing of a terminated instance is left in the API's name, the Nodes or the routes.
    fn cluster(&self, state: &mut State) -> Result<(), String> {
        let of = |groups: &'static [&str]| {
            self.nodes
                .iter()
                .filter(|it| groups.contains(&it.group))
                .map(|it| &it.instance.id)
        };
        let servers = BTreeSet::from_iter(of(&["control-plane"]).map(|id| state.cloud.instances[id].ipv4.to_string()));
        let listed = BTreeSet::from_iter(state.cloud.route53.first_zone().listed(&example::record("api"), "A"));
        require(listed == servers, || format!("the API's name leads to {listed:?}"))?;
        let (nodes, known) = (
            BTreeSet::from_iter(of(&["control-plane", "nodes"])),
            state.cluster.nodes.keys(),
        );
        require(known.clone().eq(nodes.iter().copied()), || {
            format!("the Nodes are {known:?}")
        })?;
        let routes = &state.cloud.vpc.routes;
        let mut routed = Vec::from_iter(
            routes
                .values()
                .flatten()
                .map(|interface| interface.replace("eni-", "i-")),
        );
        routed.sort();
        require(routed.iter().eq(nodes), || format!("the routes are {routes:?}"))
    }
}

fn own_name(state: &mut State, Node { instance, .. }: &Node) -> Result<(), String> {
    let name = example::record(&format!("{}.nodes", instance.id));
    let served = state
        .cloud
        .route53
        .first_zone()
        .served(&name, "A")
        .unwrap_or_default()
        .1;
    require(served == [state.cloud.instances[&instance.id].ipv4.to_string()], || {
        format!("{name} leads to {served:?}")
    })
}

fn extras(state: &mut State, Node { instance, group, .. }: &Node) -> Result<(), String> {
    let (id, scaling) = (&instance.id, state.cloud.scaling_state(&instance.id));
    require(scaling == Some("InService"), || format!("{id} is {scaling:?}"))?;
    let machine = &state.machines[id];
    let is_mounted = |path: &str| machine.mounts.iter().any(|mount| mount.path == path);
    let has_all = || {
        let uses_store =
            [paths::CONTAINERD_DATA, paths::KUBELET_DATA].map(is_mounted) == [!machine.instance_store.is_empty(); 2];
        let has_files =
            machine.symlinks.contains_key("/usr/local/bin/hello") && machine.files.contains_key("/etc/hello.conf");
        uses_store && has_files && is_mounted("/srv/cache") && machine.runs_as_written("hello.service")
    };
    require(*group != "nodes" || has_all(), || {
        format!("{id} lacks one of its extras")
    })
}

fn own_files(state: &mut State, Node { instance, group, .. }: &Node) -> Result<(), String> {
    let id = &instance.id;
    let network = (*group != "etcd").then_some(paths::CNI_CONFIG);
    for path in network.into_iter().chain([paths::KUBELET_CONFIG]) {
        require(state.machines[id].files.contains_key(path), || {
            format!("{id} lacks {path}")
        })?;
    }
    Ok(())
}

fn machine(state: &mut State, Node { instance, group, .. }: &Node) -> Result<(), String> {
    let id = &instance.id;
    let machine = &state.machines[id];
    for unit in ["containerd.service", "kubelet.service"] {
        let is_right = machine.runs_as_written(unit) && machine.services[unit].enabled;
        require(is_right, || format!("{id} does not run {unit} as it is written"))?;
    }
    require(machine.files.contains_key(paths::CONTAINERD_CONFIG), || {
        format!("{id} lacks containerd's config")
    })?;
    require(machine.sysctls["net.ipv4.ip_forward"] == "1", || {
        format!("{id} does not forward")
    })?;
    require(!machine.files.contains_key(paths::BOOTSTRAP_KUBECONFIG), || {
        format!("{id} keeps the join token")
    })?;
    let is_ready = state
        .cluster
        .nodes
        .get(&machine.kubelet_name().unwrap_or_default())
        .is_some_and(|node| node.ready && node.boot_id == machine.sysctls["kernel.random.boot_id"]);
    require(is_ready || *group == "etcd", || format!("the Node {id} is not Ready"))
}
