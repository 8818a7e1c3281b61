//! Asking the API server.

use super::diagnosis;
use super::objects::{List, Node, Pod, ServerVersion};
use crate::{eks_token, go_json};
use agent_model::finding::Finding;
use agent_model::json;
use agent_ports::names::Version;
use agent_ports::{ApiAccess, Credential, Ports, Reply, Request};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// The body of a refusal.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    reason: String,
    message: Option<String>,
}

/// `None` if the object does not exist.
pub async fn get<T: DeserializeOwned + Default>(
    ports: &Ports,
    access: &ApiAccess,
    path: &str,
) -> Result<Option<T>, Finding> {
    let Some(body) = send(ports, access, path, Request::Get).await? else {
        return Ok(None);
    };
    let object = go_json::decode(body).map_err(|error| diagnosis::undecodable(&access.endpoint, path, &error))?;
    Ok(Some(object))
}

/// `false` if the object was not as expected: there already, changed since it was read, or gone.
pub async fn change(ports: &Ports, access: &ApiAccess, path: &str, request: Request<'_>) -> Result<bool, Finding> {
    Ok(send(ports, access, path, request).await?.is_some())
}

/// Creates an object in a collection, or lays it over the one of that name.
pub async fn put(ports: &Ports, access: &ApiAccess, collection: &str, object: &Value) -> Result<(), Finding> {
    let path = format!("{collection}/{}", json::text(&object["metadata"]["name"]));
    let is_there = change(ports, access, collection, Request::Post(object)).await?
        || change(ports, access, &path, Request::Patch(object)).await?;
    if is_there {
        Ok(())
    } else {
        // It was deleted between the two calls.
        Err(diagnosis::refusal(access, &path, 404))
    }
}

/// Server-side apply, which takes any field from its other managers. `None` if the object's namespace does not exist.
pub async fn apply(ports: &Ports, access: &ApiAccess, path: &str, object: &Value) -> Result<Option<Value>, Finding> {
    let path = format!("{path}?fieldManager=bootstrap-agent&force=true");
    send(ports, access, &path, Request::Apply(object)).await
}

/// Deletes the object and what it owns, unless another has taken its name.
pub async fn delete(ports: &Ports, access: &ApiAccess, path: &str, uid: &str) -> Result<(), Finding> {
    let options = serde_json::json!({ "preconditions": { "uid": uid }, "propagationPolicy": "Background" });
    change(ports, access, path, Request::Delete(&options)).await.map(drop)
}

/// Pages are small, since a Node is some 10 KB. `token` is the `next_page` of the one before, and empty for the first.
pub(super) async fn page<T: DeserializeOwned + Default>(
    ports: &Ports,
    access: &ApiAccess,
    collection: &str,
    token: &str,
) -> Result<List<T>, Finding> {
    let token = String::from_iter(url::form_urlencoded::byte_serialize(token.as_bytes()));
    let path = format!("{collection}?limit=50&continue={token}");
    Ok(get(ports, access, &path).await?.unwrap_or_default())
}

/// Every object in a collection.
pub async fn list<T: DeserializeOwned + Default>(
    ports: &Ports,
    access: &ApiAccess,
    collection: &str,
) -> Result<Vec<T>, Finding> {
    let mut objects = Vec::new();
    let mut next_page = String::new();
    loop {
        let page = page(ports, access, collection, &next_page).await?;
        objects.extend(page.items);
        next_page = page.metadata.next_page;
        if next_page.is_empty() {
            return Ok(objects);
        }
    }
}

/// What the API server would warn of, if this patch were made. It makes none.
pub async fn warnings_for(
    ports: &Ports,
    access: &ApiAccess,
    path: &str,
    patch: &Value,
) -> Result<Vec<String>, Finding> {
    let reply = exchange(ports, access, &format!("{path}?dryRun=All"), Request::Patch(patch)).await?;
    // Each is a code, an agent, and the text in quotes.
    let text = |header: &String| serde_json::from_str(header.splitn(3, ' ').nth(2)?).ok();
    Ok(reply
        .iter()
        .flat_map(|reply| &reply.warnings)
        .filter_map(text)
        .collect())
}

async fn send(ports: &Ports, access: &ApiAccess, path: &str, request: Request<'_>) -> Result<Option<Value>, Finding> {
    let Some(reply) = exchange(ports, access, path, request).await? else {
        return Ok(None);
    };
    serde_json::from_slice(&reply.body).map_err(|_| diagnosis::refusal(access, path, reply.status))
}

/// `None` if the object is not there, or is in the way of a change.
async fn exchange(
    ports: &Ports,
    access: &ApiAccess,
    path: &str,
    request: Request<'_>,
) -> Result<Option<Reply>, Finding> {
    let reply = any_reply(ports, access, path, request).await?;
    judge(access, path, request, reply)
}

pub(super) async fn any_reply(
    ports: &Ports,
    access: &ApiAccess,
    path: &str,
    request: Request<'_>,
) -> Result<Reply, Finding> {
    let signed = with_iam_token(ports, access).await?;
    match ports
        .network
        .api(signed.as_ref().unwrap_or(access), path, request)
        .await
    {
        Ok(reply) => Ok(reply),
        Err(fault) => Err(diagnosis::why_unreachable(ports, access, &fault).await),
    }
}

pub(super) fn judge(
    access: &ApiAccess,
    path: &str,
    request: Request<'_>,
    reply: Reply,
) -> Result<Option<Reply>, Finding> {
    if matches!(reply.status, 200..=202) {
        return Ok(Some(reply));
    }
    let body = serde_json::from_slice(&reply.body).unwrap_or_default();
    let status: Status = go_json::decode(body).unwrap_or_default();
    match reply.status {
        409 if !matches!(request, Request::Get | Request::Watch) => Ok(None),
        // For an API group that it lacks, the API server answers in plain text.
        404 if status.reason == "NotFound"
            || reply.body.starts_with(b"404 page not found") && path.starts_with("/apis/") =>
        {
            Ok(None)
        }
        code => Err(diagnosis::refusal(access, path, code).with_some("answer", status.message)),
    }
}

/// The same access with a fresh token in place of an IAM role. `None` for any other credential.
async fn with_iam_token(ports: &Ports, access: &ApiAccess) -> Result<Option<ApiAccess>, Finding> {
    let Credential::Iam { cluster, region } = &access.credential else {
        return Ok(None);
    };
    let token = eks_token::token(ports, region, cluster).await?;
    Ok(Some(ApiAccess {
        credential: Credential::Token(token),
        ..access.clone()
    }))
}

pub async fn node(ports: &Ports, access: &ApiAccess, name: &str) -> Result<Option<Node>, Finding> {
    get(ports, access, &format!("/api/v1/nodes/{name}")).await
}

pub async fn pods_on(ports: &Ports, access: &ApiAccess, node: &str) -> Result<Option<Vec<Pod>>, Finding> {
    let path = format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}");
    let list = get::<List<Pod>>(ports, access, &path).await?;
    Ok(list.map(|list| list.items))
}

pub async fn version(ports: &Ports, access: &ApiAccess) -> Result<Option<Version>, Finding> {
    let answer = get::<ServerVersion>(ports, access, "/version").await?;
    Ok(answer.and_then(|answer| answer.git_version.parse().ok()))
}

/// A bootstrapper may list certificate requests, so this shows whether a join token works.
pub async fn try_token(ports: &Ports, access: &ApiAccess) -> Result<(), Finding> {
    let path = "/apis/certificates.k8s.io/v1/certificatesigningrequests?limit=1";
    send(ports, access, path, Request::Get).await?;
    Ok(())
}
