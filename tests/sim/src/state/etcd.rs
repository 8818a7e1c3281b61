//! As much of etcd as can go wrong: who is a member, who has data, and who can reach whom.

use crate::State;
use crate::cluster::Cluster;
use crate::sha256_hex;
use crate::state::rule::Rule;
use agent_ports::{Content, Reply};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::Instant;

#[derive(Default)]
pub struct Etcd {
    /// By cluster id.
    pub clusters: BTreeMap<String, Raft>,
    snapshots: Vec<Cluster>,
    added: u64,
    /// The `main` cluster whose objects the API has, and those of the others, which an undo brings back.
    serving: Option<String>,
    set_aside: BTreeMap<String, Cluster>,
    pub database: super::database::Database,
    pub alarm: Option<&'static str>,
    /// Learners never catch up.
    pub learners_lag: bool,
    /// The scenario throws the cluster away on purpose.
    pub may_found_again: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Raft {
    /// The client port, which tells `main` from `events`.
    pub port: u16,
    pub members: BTreeMap<String, Peer>,
    /// It has had a quorum, and so may have acknowledged writes.
    pub has_served: bool,
    restores: Option<usize>,
    /// When the key that says who restarts was written, and its lease.
    turn: Option<(Instant, Duration)>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Peer {
    pub url: String,
    pub name: String,
    pub is_learner: bool,
    has_had_data: bool,
}

/// A running member.
#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub cluster: String,
    pub member: String,
    pub port: u16,
    pub data: String,
}

fn id(text: &str) -> String {
    u64::from_str_radix(&sha256_hex(text)[..15], 16).unwrap().to_string()
}

fn host(url: &str) -> &str {
    url.trim_start_matches("https://").split(':').next().unwrap_or_default()
}

fn port(url: &str) -> u16 {
    url.rsplit(':').next().unwrap().parse().unwrap()
}

fn wal(data: &str) -> String {
    format!("{data}/member/wal/0.wal")
}

impl Etcd {
    /// Like etcd, this derives every id from the token and the URLs alone.
    fn found(&mut self, token: &str, peers: &str, own_url: &str, restores: Option<usize>) -> (String, String) {
        let (cluster, urls) = (
            id(&format!("{token}{peers}")),
            peers.split(',').map(|it| it.split_once('=').unwrap().1),
        );
        let members = urls
            .map(|url| {
                (
                    id(&format!("{token}{url}")),
                    Peer {
                        url: url.into(),
                        ..Peer::default()
                    },
                )
            })
            .collect();
        self.clusters.entry(cluster.clone()).or_insert(Raft {
            port: port(own_url) - 1,
            members,
            has_served: false,
            restores,
            turn: None,
        });
        (cluster, id(&format!("{token}{own_url}")))
    }
}

impl State {
    /// Starts etcd as its config says, or gives the last line of its log.
    pub(crate) fn start_etcd(&mut self, instance: &str, config_path: &str) -> Result<Process, String> {
        let config = self
            .read_file(instance, config_path)?
            .ok_or("failed to read the config file")?;
        let config: Value = serde_json::from_slice(&config.bytes).unwrap();
        let text = |key: &str| config[key].as_str().unwrap();
        let (data, own_url) = (text("data-dir").to_owned(), text("initial-advertise-peer-urls"));
        let on_root_disk = self.volume_at(instance, &data)?.is_none();
        self.forbid(Rule::NoDiskNoEtcd, on_root_disk, || {
            format!("etcd started on the root disk of {instance}")
        });
        let (cluster, member) = match self.read_file(instance, &wal(&data))? {
            Some(log) => serde_json::from_slice(&log.bytes).unwrap(),
            None => {
                let ids = match text("initial-cluster-state") {
                    "new" => self
                        .etcd
                        .found(text("initial-cluster-token"), text("initial-cluster"), own_url, None),
                    _ => self.join(instance, text("initial-cluster"), own_url)?,
                };
                self.give_data(instance, &data, &ids)?;
                ids
            }
        };
        let known = self
            .etcd
            .clusters
            .get(&cluster)
            .is_some_and(|raft| raft.members.contains_key(&member));
        let process = Process {
            cluster,
            member,
            port: port(own_url) - 1,
            data,
        };
        known
            .then_some(process)
            .ok_or("the member has been permanently removed from the cluster".into())
    }

    fn give_data(
        &mut self,
        instance: &str,
        data: &str,
        ids @ (cluster, member): &(String, String),
    ) -> Result<(), String> {
        let raft = self.etcd.clusters.get_mut(cluster).unwrap();
        let has_served = raft.has_served;
        let peer = raft.members.get_mut(member).ok_or("the member has been removed")?;
        let forgets = std::mem::replace(&mut peer.has_had_data, true) && has_served && !peer.name.is_empty();
        self.forbid(Rule::OneCluster, forgets, || {
            format!("{instance} started member {member} empty, after it had had a vote")
        });
        self.write_file(instance, &wal(data), Content::private(json!(ids).to_string()))
    }

    fn join(&mut self, instance: &str, peers: &str, own_url: &str) -> Result<(String, String), String> {
        let others = peers
            .split(',')
            .map(|it| it.split_once('=').unwrap().1)
            .filter(|url| *url != own_url);
        let mut reached = others.filter_map(|url| self.process_behind(instance, None, url));
        let cluster = reached
            .next()
            .ok_or("cannot fetch cluster info from peer urls")?
            .1
            .cluster;
        let members = &self.etcd.clusters[&cluster].members;
        let own = members
            .iter()
            .find(|(_, peer)| peer.url == own_url && members.len() == peers.split(',').count());
        Ok((
            cluster.clone(),
            own.ok_or("error validating peerURLs: member count is unequal")?
                .0
                .clone(),
        ))
    }

    /// The member that a pod finds at a peer URL, by its hosts file.
    fn process_behind(&self, instance: &str, pod: Option<&Process>, url: &str) -> Option<(String, Process)> {
        let hosts = self.machines.get(instance)?.hosts_seen_by(pod)?;
        let address = hosts
            .lines()
            .find_map(|line| line.strip_suffix(host(url))?.strip_suffix(' '))?;
        self.etcd_at(address, port(url) - 1)
    }

    pub(crate) fn etcd_at(&self, address: &str, port: u16) -> Option<(String, Process)> {
        let instance = self.instance_at(address).filter(|it| !self.machines[*it].is_cut_off)?;
        Some((instance.into(), self.machines[instance].etcd_on(port)?.clone()))
    }

    /// The members that this one is connected to both ways, itself included.
    fn connected(&self, instance: &str, own: &Process) -> Vec<&Peer> {
        let members = &self.etcd.clusters[&own.cluster].members;
        let Some(me) = members.get(&own.member) else {
            return Vec::new();
        };
        let is_connected = |(id, peer): &(&String, &Peer)| {
            let there = self
                .process_behind(instance, Some(own), &peer.url)
                .filter(|(_, it)| it.member == **id);
            let back = |(host, it): (String, Process)| self.process_behind(&host, Some(&it), &me.url);
            **id == own.member || there.and_then(back).is_some_and(|(_, it)| it == *own)
        };
        members.iter().filter(is_connected).map(|(_, peer)| peer).collect()
    }

    pub(crate) fn has_quorum(&mut self, instance: &str, own: &Process) -> bool {
        let voters = self.etcd.clusters[&own.cluster]
            .members
            .values()
            .filter(|peer| !peer.is_learner)
            .count();
        if 2 * self
            .connected(instance, own)
            .iter()
            .filter(|peer| !peer.is_learner)
            .count()
            <= voters
        {
            return false;
        }
        let machine = self.machine(instance);
        machine.was_verified |= machine.kubelet_server().is_none();
        let has_rival = self
            .etcd
            .clusters
            .iter()
            .any(|(id, it)| *id != own.cluster && it.port == own.port && it.has_served);
        let raft = self.etcd.clusters.get_mut(&own.cluster).unwrap();
        raft.members.get_mut(&own.member).unwrap().name = own.member.clone();
        let (is_first_time, restores) = (!std::mem::replace(&mut raft.has_served, true), raft.restores);
        if own.port == 2379 {
            self.serve_objects_of(&own.cluster);
        }
        if is_first_time {
            match restores {
                Some(snapshot) if own.port == 2379 => self.cluster = self.etcd.snapshots[snapshot].clone(),
                Some(_) => {}
                None => self.forbid(Rule::OneCluster, has_rival && !self.etcd.may_found_again, || {
                    format!("{instance} founded a second cluster")
                }),
            }
        }
        true
    }

    fn serve_objects_of(&mut self, cluster: &str) {
        if let Some(other) = self
            .etcd
            .serving
            .replace(cluster.into())
            .filter(|other| other != cluster)
        {
            self.etcd.set_aside.insert(other, self.cluster.clone());
            if let Some(own) = self.etcd.set_aside.remove(cluster) {
                self.cluster = own;
            }
        }
    }

    pub(crate) fn etcd_health(&mut self, instance: &str, own: &Process) -> Reply {
        let reason = self
            .etcd
            .alarm
            .or((own.port == 2379 && !self.etcd.database.without_space.is_empty()).then_some("ALARM NOSPACE"))
            .or((!self.has_quorum(instance, own)).then_some("RAFT NO LEADER"));
        let status = if reason.is_some() { 503 } else { 200 };
        Reply::new(status, json!({ "reason": reason }).to_string())
    }

    pub(crate) fn etcd_call(
        &mut self,
        instance: &str,
        own: &Process,
        path: &str,
        body: &Value,
    ) -> Result<Value, &'static str> {
        self.has_quorum(instance, own)
            .then_some(())
            .ok_or("etcdserver: no leader")?;
        let connected: Vec<Peer> = self.connected(instance, own).into_iter().cloned().collect();
        let mut voters = self.etcd.clusters[&own.cluster].members.iter();
        let leader = voters.find(|(_, peer)| connected.contains(peer) && !peer.is_learner);
        let leader = leader.map(|(id, _)| id.clone());
        if let Some(answer) = self.database_call(
            own.port,
            &own.member,
            leader.as_ref(),
            path.trim_start_matches("/v3/"),
            body,
        ) {
            return answer;
        }
        self.etcd.added += 1;
        let Raft { members, turn, .. } = self.etcd.clusters.get_mut(&own.cluster).unwrap();
        let id = body["ID"].as_str().unwrap_or_default();
        match path.trim_start_matches("/v3/") {
            _ if members[&own.member].is_learner => return Err("etcdserver: rpc not supported for learner"),
            "cluster/member/list" => {}
            // A lease's id is its length. The gateway sends 64-bit numbers as text.
            "lease/grant" => return Ok(json!({ "ID": body["TTL"].to_string() })),
            "kv/txn" => {
                let is_free = turn.is_none_or(|(since, lease)| since.elapsed() > lease);
                let lease = crate::secs(
                    body["success"][0]["request_put"]["lease"]
                        .as_str()
                        .unwrap()
                        .parse()
                        .unwrap(),
                );
                *turn = if is_free { Some((Instant::now(), lease)) } else { *turn };
                if is_free && own.port == 2379 {
                    let holder = body["success"][0]["request_put"]["value"].clone();
                    self.etcd
                        .database
                        .keys
                        .insert("/bootstrap-agent/restarting".into(), holder);
                }
                return Ok(json!({ "succeeded": is_free }));
            }
            "cluster/member/add" if members.values().any(|peer| peer.is_learner) => {
                return Err("etcdserver: too many learner members");
            }
            "cluster/member/add" if connected.len() < members.len() => return Err("etcdserver: unhealthy cluster"),
            "cluster/member/add" => {
                let peer = Peer {
                    url: body["peerURLs"][0].as_str().unwrap().into(),
                    is_learner: body["isLearner"] == true,
                    ..Peer::default()
                };
                members
                    .values()
                    .all(|it| it.url != peer.url)
                    .then_some(())
                    .ok_or("etcdserver: Peer URLs already exists")?;
                let votes_at_once = !peer.is_learner;
                members.insert(self.etcd.added.to_string(), peer);
                self.forbid(Rule::OneCluster, votes_at_once, || {
                    "a member was added with a vote, and not as a learner".into()
                });
            }
            "cluster/member/promote" => {
                let caught_up = members
                    .get_mut(id)
                    .filter(|peer| connected.contains(peer) && !self.etcd.learners_lag);
                caught_up
                    .ok_or("etcdserver: can only promote a learner member which is in sync with leader")?
                    .is_learner = false;
            }
            "cluster/member/remove" => _ = members.remove(id).ok_or("etcdserver: member not found")?,
            other => panic!("the model has no call {other}"),
        }
        let listed = |(id, it): (&String, &Peer)| json!({ "ID": id, "name": it.name, "peerURLs": [it.url], "isLearner": it.is_learner });
        Ok(json!({ "members": Vec::from_iter(self.etcd.clusters[&own.cluster].members.iter().map(listed)) }))
    }

    pub(crate) fn take_snapshot(&mut self) -> Content {
        self.etcd.snapshots.push(self.cluster.clone());
        Content::private((self.etcd.snapshots.len() - 1).to_string())
    }

    pub(crate) fn etcdutl(&mut self, instance: &str, words: &[String]) -> Result<(), String> {
        let flag = |name: &str| {
            words
                .iter()
                .find_map(|word| word.strip_prefix(&format!("--{name}=")))
                .unwrap()
        };
        if words[2] == "status" {
            return self
                .read_file(instance, &words[3])?
                .map(drop)
                .ok_or("no such file".into());
        }
        let snapshot = self
            .read_file(instance, &words[3])?
            .and_then(|file| file.text().parse().ok());
        let snapshot = Some(snapshot.ok_or("snapshot missing hash but --skip-hash-check=false")?);
        if !words.iter().any(|word| word.starts_with("--initial-cluster")) {
            return self.write_file(
                instance,
                &format!("{}/member/snap/db", flag("data-dir")),
                Content::private(""),
            );
        }
        let ids = self.etcd.found(
            flag("initial-cluster-token"),
            flag("initial-cluster"),
            flag("initial-advertise-peer-urls"),
            snapshot,
        );
        self.give_data(instance, flag("data-dir"), &ids)
    }
}
