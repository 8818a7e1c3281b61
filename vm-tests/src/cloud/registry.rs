//! A real registry, the CNCF's Distribution, under the name of one on the internet.

use crate::harness::addresses::{PRIVATE_REGISTRY, PUBLIC_REGISTRY, Site};
use crate::harness::place::Place;
use crate::harness::process::{Daemon, Run, command, eventually};
use crate::harness::setup::authority;
use crate::harness::setup::containers::{self, Image};
use agent_model::text::sha256_hex;
use anyhow::{Context, Result};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::process::Command;

/// The guests' stand-in for `ecr-credential-provider`, which knows the private registry's login.
pub const ECR_PROVIDER: &str = "/usr/local/bin/lab-ecr-provider";
pub const LOGIN: &str = "AWS:lab-registry-password";
/// The same login, with the password under bcrypt.
const HTPASSWD: &str = "AWS:$2y$04$LabRegistrySaltLabRegeNFKFqCpoM/L1oERVAfI6ubPRXkXrOhW\n";
const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

pub struct Registry {
    site: Site,
    server: RefCell<Option<Daemon>>,
}

impl Registry {
    /// `registry.k8s.io`, with Kubernetes' images.
    pub fn public(place: &Place) -> Result<Self> {
        let registry = Self::create(place, PUBLIC_REGISTRY, json!({}))?;
        registry.push(place, "", &containers::of_kubernetes()?)?;
        Ok(registry)
    }

    /// An empty one on ECR's host, which needs a login.
    pub fn private(place: &Place) -> Result<Self> {
        fs::write(place.path("htpasswd"), HTPASSWD)?;
        let auth = json!({ "htpasswd": { "realm": "ecr", "path": "/run/htpasswd" } });
        Self::create(place, PRIVATE_REGISTRY, auth)
    }

    fn create(place: &Place, site: Site, auth: Value) -> Result<Self> {
        let name = site.names[0];
        let identity = authority::issue(place.cache, &site)?.identity();
        fs::create_dir(place.path(name))?;
        fs::write(place.path(&format!("{name}/identity.pem")), identity.expose())?;
        let identity = format!("/run/{name}/identity.pem");
        let config = json!({
            "version": "0.1",
            "log": { "level": "warn" },
            "storage": { "filesystem": { "rootdirectory": format!("/run/{name}") } },
            "http": { "addr": format!("{}:443", site.address), "tls": { "certificate": identity, "key": identity } },
            "auth": auth,
        });
        fs::write(place.path(&format!("{name}/config.json")), config.to_string())?;
        let registry = Self {
            site,
            server: RefCell::default(),
        };
        registry.start(place).map(|()| registry)
    }

    pub fn name(&self) -> &'static str {
        self.site.names[0]
    }

    /// It keeps its images. Meanwhile every connection is refused.
    pub fn stop(&self) {
        self.server.take();
    }

    pub fn start(&self, place: &Place) -> Result<()> {
        let name = self.name();
        self.stop();
        let mut server = place.tool(&format!("docker-registry serve /run/{name}/config.json"));
        self.server
            .replace(Some(server.daemon(&place.path(&format!("{name}.log")))?));
        eventually(60, name, || self.curl(place, &self.url("")).text().map(drop))
    }

    /// The lines of its log for the requests that came from `client`.
    pub fn requests_from(&self, place: &Place, client: impl ToString) -> Result<Vec<String>> {
        let log = fs::read_to_string(place.path(&format!("{}.log", self.name())))?;
        let start = client.to_string() + " ";
        Ok(log
            .lines()
            .filter(|line| line.starts_with(&start))
            .map(String::from)
            .collect())
    }

    /// Each image keeps its path and its tag, after `prefix`.
    pub fn push(&self, place: &Place, prefix: &str, images: &[Image]) -> Result<()> {
        let layer = containers::layer([])?;
        let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
        gzip.write_all(&layer)?;
        let packed_layer = gzip.finish()?;
        let mut have_the_layer = BTreeSet::new();
        for image in images {
            let (_, path_and_tag) = image.name.split_once('/').context("an image names no registry")?;
            let (path, tag) = path_and_tag.split_once(':').context("an image has no tag")?;
            let repository = format!("{prefix}{path}");
            if have_the_layer.insert(path) {
                self.upload(place, &repository, &packed_layer)?;
            }
            let config = image.config(&layer).to_string();
            self.upload(place, &repository, config.as_bytes())?;
            let manifest = json!({
                "schemaVersion": 2,
                "mediaType": MANIFEST_TYPE,
                "config": descriptor("config.v1+json", config.as_bytes()),
                "layers": [descriptor("layer.v1.tar+gzip", &packed_layer)],
            });
            let url = self.url(&format!("{repository}/manifests/{tag}"));
            self.put(place, &url, MANIFEST_TYPE, manifest.to_string().as_bytes())?;
        }
        Ok(())
    }

    fn upload(&self, place: &Place, repository: &str, blob: &[u8]) -> Result<()> {
        let uploads = self.url(&format!("{repository}/blobs/uploads/"));
        let headers = self.curl(place, &uploads).args(["-i", "-X", "POST"]).text()?;
        let location = headers.lines().find_map(|line| line.strip_prefix("Location: "));
        let location = location.context("the registry gave no place to upload to")?;
        let url = format!("{location}&digest={}", digest(blob));
        self.put(place, &url, "application/octet-stream", blob)
    }

    fn put(&self, place: &Place, url: &str, content_type: &str, body: &[u8]) -> Result<()> {
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(body)?;
        let mut curl = self.curl(place, url);
        curl.args(["-H", &format!("Content-Type: {content_type}"), "--upload-file"]);
        curl.arg(file.path()).text().map(drop)
    }

    fn url(&self, path: &str) -> String {
        format!("https://{}/v2/{path}", self.name())
    }

    /// The public registry ignores the login.
    fn curl(&self, place: &Place, url: &str) -> Command {
        let route = format!("--noproxy * --resolve {}:443:{}", self.name(), self.site.address);
        let mut curl = command("curl", &format!("-fsS --http1.1 {route} --user {LOGIN} {url} --cacert"));
        curl.arg(authority::certificate_file(place.cache));
        curl
    }
}

fn digest(blob: &[u8]) -> String {
    format!("sha256:{}", sha256_hex(blob))
}

fn descriptor(kind: &str, blob: &[u8]) -> Value {
    json!({ "mediaType": format!("application/vnd.oci.image.{kind}"), "size": blob.len(), "digest": digest(blob) })
}
