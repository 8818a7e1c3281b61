//! The programs and images that kOps lists by hash, each at nodeup's path.

use super::{Done, Draft, gather, plain};
use crate::config::{Binary, Download, Placement};
use crate::node::{Preload, RuntimeSetup};
use crate::paths;
use crate::ports::Content;
use base64::prelude::*;

/// Plain HTTP will do, since the hash decides. Other clouds' schemes are passed over.
fn binary(hash: &str, urls: &[&str]) -> Result<Binary, String> {
    let download = |url: &&str| match url.starts_with("http://") {
        true => url::Url::parse(url).ok().map(|url| Download::Web(url.into())),
        false => Download::try_from(url.to_string()).ok(),
    };
    let urls: Vec<_> = urls.iter().filter_map(download).collect();
    if urls.is_empty() {
        return Err(format!("the asset {hash} has no http, https or s3 address"));
    }
    Ok(Binary { sha256: hash.parse()?, urls, directory: None, placement: Placement::Replace })
}

/// What an asset is, by its file's name, and where its programs go.
fn place(file: &str) -> Option<(&'static str, &'static str)> {
    let known = [
        ("kubelet", "kubelet", "/usr/local/bin"),
        ("kubectl", "kubectl", "/usr/local/bin"),
        ("ecr-credential-provider", "ecr-credential-provider", "/usr/local/bin"),
        ("crictl", "crictl", "/usr/local/bin"),
        ("nerdctl", "nerdctl", "/usr/local/bin"),
        ("cni", "cni-plugins", paths::CNI_PLUGINS),
        ("runc.", "runc", "/usr/sbin"),
    ];
    let by_start =
        known.into_iter().find(|(start, ..)| file.starts_with(start)).map(|(_, name, folder)| (name, folder));
    // `containerd.packages` may name any archive.
    by_start.or([".tar.gz", ".tgz"].iter().any(|end| file.ends_with(end)).then_some(("containerd", "/usr/bin")))
}

impl Draft<'_> {
    pub(super) fn assets(&mut self) -> Done {
        let architecture = &self.it.facts.architecture;
        let installs_plugins = self.config.is_on("InstallCNIAssets");
        for asset in self.config.section("Assets").strings(architecture) {
            let (hash, urls) = asset.split_once('@').ok_or("an asset has no hash")?;
            let urls: Vec<&str> = urls.split(',').collect();
            let file = urls.first().and_then(|url| url.split('?').next()?.rsplit('/').next()).unwrap_or_default();
            let Some((name, folder)) = place(file).filter(|(name, _)| !self.node.binaries.contains_key(*name)) else {
                self.node.omissions.push(format!("the asset {file}"));
                continue;
            };
            let is_wanted = match name {
                "kubectl" => self.has_api_server(),
                "cni-plugins" => installs_plugins,
                "containerd" | "runc" => self.node.runtime.setup != RuntimeSetup::NotOurs,
                _ => true,
            };
            if is_wanted {
                let placement = if name == "cni-plugins" { Placement::Seed } else { Placement::Replace };
                let binary = Binary { directory: Some(folder.parse()?), placement, ..binary(hash, &urls)? };
                self.node.binaries.insert(name.into(), binary);
            }
        }
        for mut image in self.config.section("images").sections(architecture) {
            let (hash, sources) = (image.string("hash"), image.strings("sources"));
            let download = binary(&hash, &sources.iter().map(String::as_str).collect::<Vec<_>>())?;
            self.node.preloads.push(Preload::Archive { image: image.take_text("name"), download });
            self.done_with(image);
        }
        Ok(())
    }

    pub(super) fn file_assets(&mut self) -> Done {
        for mut asset in self.config.sections("FileAssets") {
            let (name, content) = (asset.string("name"), asset.string("content"));
            let path = plain(&asset.take_text("path").unwrap_or(format!("/srv/kubernetes/assets/{name}")))?;
            let bytes = match asset.is_on("isBase64") {
                true => BASE64_STANDARD_NO_PAD.decode(content.split(['\r', '\n', '=']).collect::<String>()).ok(),
                false => Some(content.into_bytes()),
            };
            let mode = u32::from_str_radix(&asset.take_text("mode").unwrap_or("0440".into()), 8)
                .ok()
                .filter(|mode| *mode <= 0o777);
            let bytes = bytes.ok_or(format!("the file asset {path} is not valid base64"))?;
            self.file(&path, Content::new(bytes, mode.ok_or(format!("the file asset {path} has no valid mode"))?));
            asset.ignore(&["roles"]);
            self.done_with(asset);
        }
        if let Some(config) = self.it.objects.get(&gather::secret("dockerconfig")) {
            self.file("/root/.docker/config.json", Content::private(config.expose()));
        }
        Ok(())
    }
}
