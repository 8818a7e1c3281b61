//! Applying one of the user's objects, and deleting one that is no longer listed.

use agent_clients::kube::{self, Discovery};
use agent_model::addons::ObjectName;
use agent_model::finding::{Code, Finding};
use agent_model::json::{self, text};
use agent_ports::{ApiAccess, Ports};
use serde_json::{Value, json};

/// Marks an object that did not exist before the agent applied it. No other is ever pruned.
const CREATED: &str = "bootstrap-agent/created";

pub struct Cluster<'a> {
    ports: &'a Ports,
    admin: &'a ApiAccess,
    discovery: Discovery,
}

fn was_created_by_us(object: &Value) -> bool {
    object["metadata"]["annotations"][CREATED] == "true"
}

fn failing(name: &ObjectName, what: &str, cause: &Finding) -> Finding {
    let answer = cause.evidence().iter().find(|(evidence, _)| evidence == "answer");
    // The API server may quote what it refuses.
    let answer = answer.filter(|_| name.kind != "Secret").map(|(_, answer)| answer);
    let finding = Finding::new(Code::AddonFailing, format!("the add-on {name} cannot be {what}"));
    match answer {
        Some(answer) => finding.with("answer", answer),
        None => finding.with("error", cause.summary()),
    }
}

impl<'a> Cluster<'a> {
    pub fn new(ports: &'a Ports, admin: &'a ApiAccess) -> Self {
        Self {
            ports,
            admin,
            discovery: Discovery::default(),
        }
    }

    /// Its path, and the object there. `None` if the API server has no such kind.
    async fn find(&mut self, name: &ObjectName) -> Result<Option<(String, Option<Value>)>, Finding> {
        let Some(path) = self.discovery.path(self.ports, self.admin, name).await? else {
            return Ok(None);
        };
        let object = kube::get(self.ports, self.admin, &path).await?;
        Ok(Some((path, object)))
    }

    pub async fn has(&mut self, name: &ObjectName) -> Result<bool, Finding> {
        Ok(matches!(self.find(name).await?, Some((_, Some(_)))))
    }

    /// Gives the object's uid.
    pub async fn apply(&mut self, manifest: &Value) -> Result<String, Finding> {
        let name = &ObjectName::of(manifest);
        let refused = |why: String| {
            Finding::new(
                Code::AddonFailing,
                format!("the add-on {name} cannot be applied: {why}"),
            )
        };
        let failed = |cause| failing(name, "applied", &cause);
        let Some((path, present)) = self.find(name).await.map_err(failed)? else {
            return Err(refused(format!(
                "the API server has no such kind in {}; list its CRD too",
                name.api_version
            )));
        };
        let mut manifest = manifest.clone();
        if present.as_ref().is_none_or(was_created_by_us) {
            json::merge(
                &mut manifest,
                json!({ "metadata": { "annotations": { CREATED: "true" } } }),
            );
        }
        match kube::apply(self.ports, self.admin, &path, &manifest)
            .await
            .map_err(failed)?
        {
            Some(applied) => Ok(text(&applied["metadata"]["uid"]).into()),
            None => Err(refused(
                "its namespace does not exist, or it has a `resourceVersion` or `uid`".into(),
            )),
        }
    }

    /// `is_listed` judges by uid, since an object may be listed under another name now, such as a newer API version.
    pub async fn prune(&mut self, name: &ObjectName, is_listed: impl Fn(&str) -> bool) -> Result<(), Finding> {
        let failed = |cause| failing(name, "pruned", &cause);
        let Some((path, Some(object))) = self.find(name).await.map_err(failed)? else {
            return Ok(());
        };
        let uid = text(&object["metadata"]["uid"]);
        if was_created_by_us(&object) && !is_listed(uid) && !name.is_never_pruned() {
            kube::delete(self.ports, self.admin, &path, uid).await.map_err(failed)?;
        }
        Ok(())
    }
}
