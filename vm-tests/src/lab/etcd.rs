//! An etcd client outside the guests, which remembers every write that was acknowledged.

use super::Lab;
use crate::harness::process::{Run, command, eventually};
use agent_model::pki::{Authority, Subject, Usage};
use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::*;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

pub struct Etcd {
    directory: PathBuf,
}

impl Etcd {
    pub fn new(lab: &Lab) -> Result<Self> {
        let pem = lab
            .cloud
            .lock()
            .stored(&agent_model::etcd_names::authority_key("main"))
            .context("etcd has no CA")?;
        let authority = Authority::parse(pem.as_bytes()).map_err(|why| anyhow!(why))?;
        let issued = authority.issue(&Subject::new("lab", None, Usage::Client), None, SystemTime::now());
        std::fs::write(
            lab.place.path("etcd-client.pem"),
            issued.map_err(|why| anyhow!(why))?.identity().expose(),
        )?;
        std::fs::write(lab.place.path("etcd-ca.crt"), authority.certificates)?;
        Ok(Self {
            directory: lab.place.directory.clone(),
        })
    }

    pub fn call(&self, member: Ipv4Addr, path: &str, body: Value) -> Result<Value> {
        let options = "-sS --fail-with-body --noproxy * --connect-timeout 2 -m 15 --cacert etcd-ca.crt --cert etcd-client.pem -d @-";
        let mut curl = command("curl", &format!("{options} https://{member}:2379/v3/{path}"));
        Ok(serde_json::from_str(
            &curl.current_dir(&self.directory).text_from(&body.to_string())?,
        )?)
    }

    pub fn put(&self, member: Ipv4Addr, key: &str) -> Result<Value> {
        self.call(
            member,
            "kv/put",
            json!({ "key": BASE64_STANDARD.encode(format!("lab/{key}")) }),
        )
    }

    /// What [`Self::put`] wrote, from this member's own copy once it has caught up.
    pub fn keys(&self, member: Ipv4Addr) -> Result<BTreeSet<String>> {
        let range = json!({ "key": BASE64_STANDARD.encode("lab/"), "range_end": BASE64_STANDARD.encode("lab0") });
        let found = eventually(120, "a read", || self.call(member, "kv/range", range.clone()))?;
        let key = |it: &Value| {
            Some(String::from_utf8(BASE64_STANDARD.decode(it["key"].as_str()?).ok()?).ok()?[4..].to_owned())
        };
        Ok(found["kvs"].as_array().into_iter().flatten().filter_map(key).collect())
    }

    /// Each member's name and id, and the cluster's.
    pub fn ids(&self, member: Ipv4Addr) -> Result<std::collections::BTreeMap<String, String>> {
        let list = eventually(120, "the members", || {
            self.call(member, "cluster/member/list", json!({ "linearizable": true }))
        })?;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let members = list["members"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|it| (text(&it["name"]), text(&it["ID"])));
        Ok(members
            .chain([("the cluster".into(), text(&list["header"]["cluster_id"]))])
            .collect())
    }

    /// Writes to each running instance in turn while `work` lasts, and returns the keys that were acknowledged.
    pub fn acknowledged_during(
        &self,
        lab: &Lab,
        prefix: &str,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<BTreeSet<String>> {
        let (is_over, cloud) = (AtomicBool::new(false), lab.cloud.clone());
        let write = |number: usize| {
            std::thread::sleep(Duration::from_millis(700));
            let members: Vec<_> = cloud.lock().instances.values().map(|instance| instance.ipv4).collect();
            let key = format!("{prefix}-{number}");
            self.put(*members.get(number % members.len().max(1))?, &key)
                .ok()
                .map(|_| key)
        };
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                (0..)
                    .take_while(|_| !is_over.load(Ordering::Relaxed))
                    .filter_map(write)
                    .collect()
            });
            let worked = work();
            is_over.store(true, Ordering::Relaxed);
            worked.and_then(|()| writer.join().map_err(|_| anyhow!("the writer died")))
        })
    }

    /// The same, for work during which etcd must be available.
    pub fn writing_during(
        &self,
        lab: &Lab,
        prefix: &str,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<BTreeSet<String>> {
        let written = self.acknowledged_during(lab, prefix, work)?;
        ensure!(written.len() > 10, "only {} writes were acknowledged", written.len());
        Ok(written)
    }
}
