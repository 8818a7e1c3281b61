//! The simulation's cloud, served over HTTP in AWS's wire formats. IAM is enforced, and
//! signatures are not checked.

mod ec2;
mod metadata;
mod permissions;
mod route53;
mod s3;
mod scaling;
pub mod sts;
mod trail;

pub use permissions::Permission;
pub use trail::Call;

use agent_sim::cloud::{Api, ApiError, Caller, Cloud};
use agent_sim::faults::Effect;
use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Query, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use tokio::net::TcpListener;
use trail::Trail;

pub const REQUEST_ID: &str = "lab-request-0001";

#[derive(Clone)]
pub struct SharedCloud {
    cloud: Arc<Mutex<Cloud>>,
    trail: Arc<Mutex<Trail>>,
}

impl SharedCloud {
    pub fn new(cloud: Cloud) -> Self {
        Self {
            cloud: Arc::new(Mutex::new(cloud)),
            trail: Arc::default(),
        }
    }

    pub fn lock(&self) -> MutexGuard<'_, Cloud> {
        self.cloud.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn trail(&self) -> MutexGuard<'_, Trail> {
        self.trail.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Request {
    method: Method,
    path: String,
    query: BTreeMap<String, String>,
    headers: HeaderMap,
    body: Bytes,
    /// The region that the request was signed for.
    region: String,
}

impl Request {
    fn form(&self) -> BTreeMap<String, String> {
        url::form_urlencoded::parse(&self.body).into_owned().collect()
    }

    fn bucket_and_key(&self) -> String {
        // The only character in our keys that a URL escapes.
        self.path.trim_matches('/').replace("%3A", ":")
    }
}

/// What a request asks for: its IAM action and resource, and the work.
type Operation<'a> = (
    String,
    String,
    Box<dyn FnOnce(&mut Caller) -> Api<Response> + Send + 'a>,
);

pub async fn serve(cloud: &SharedCloud, services_at: &str, metadata_at: &str) -> anyhow::Result<()> {
    let services = Router::new()
        .fallback(handle)
        .layer(DefaultBodyLimit::disable())
        .with_state(cloud.clone());
    tokio::spawn(axum::serve(TcpListener::bind((services_at, 4566)).await?, services).into_future());
    let metadata = Router::new().fallback(metadata::handle).with_state(cloud.clone());
    let metadata = metadata.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(TcpListener::bind((metadata_at, 80)).await?, metadata).into_future());
    Ok(())
}

async fn handle(
    State(cloud): State<SharedCloud>,
    Query(query): Query<BTreeMap<String, String>>,
    (method, uri, headers): (Method, Uri, HeaderMap),
    body: Bytes,
) -> Response {
    let authorization = headers
        .get("authorization")
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default();
    let scope: Vec<&str> = authorization
        .split_once("Credential=")
        .unwrap_or_default()
        .1
        .split('/')
        .collect();
    let [caller, _, region, service, ..] = scope[..] else {
        return StatusCode::FORBIDDEN.into_response();
    };
    let request = Request {
        method,
        path: uri.path().into(),
        query,
        headers: headers.clone(),
        body,
        region: region.into(),
    };
    let (action, target, work) = match service {
        "ec2" => ec2::operation(&request),
        "autoscaling" => scaling::operation(&request),
        "route53" => route53::operation(&request),
        "sts" => sts::operation(),
        _ => s3::operation(&request),
    };
    let call = trail::call(&mut cloud.lock(), caller, &action, &request);
    cloud.trail().extend(call);
    let effect = cloud.lock().faults.admit(caller, &action, &target);
    let result = match &effect {
        Some(Effect::Refuse(error)) => Err(error.clone()),
        Some(Effect::Drop(_) | Effect::Freeze { after_effect: false }) => std::future::pending().await,
        None | Some(Effect::LoseReply | Effect::Freeze { after_effect: true }) => {
            let mut cloud = cloud.lock();
            cloud.ec2.spend(&action).and_then(|()| work(&mut cloud.caller(caller)))
        }
        Some(Effect::Stall { .. } | Effect::Crash { .. }) => Err(unsupported("a fault that only the simulation has")),
    };
    if matches!(effect, Some(Effect::LoseReply | Effect::Freeze { .. })) {
        std::future::pending::<()>().await;
    }
    let headers = [
        ("x-amzn-requestid", REQUEST_ID),
        ("x-amz-request-id", REQUEST_ID),
        ("x-amz-bucket-region", s3::BUCKET_REGION),
    ];
    match result {
        Ok(body) => (headers, body).into_response(),
        Err(ApiError { status, code, message }) => {
            let error = tag("Error", text("Code", code) + &text("Message", message));
            let body = match service {
                "ec2" => tag("Response", tag("Errors", error) + &text("RequestID", REQUEST_ID)),
                "route53" | "autoscaling" => tag("ErrorResponse", error),
                _ => error,
            };
            (
                StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_REQUEST),
                headers,
                body,
            )
                .into_response()
        }
    }
}

fn tag(name: &str, inner: impl AsRef<str>) -> String {
    format!("<{name}>{}</{name}>", inner.as_ref())
}

fn text(name: &str, value: impl ToString) -> String {
    tag(
        name,
        value
            .to_string()
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;"),
    )
}

fn unsupported(what: &str) -> ApiError {
    ApiError::new(400, "UnsupportedOperation", format!("the lab does not serve {what}"))
}
