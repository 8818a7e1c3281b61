//! The user's own files.

use super::{Done, Draft, gather};
use agent_ports::{Content, paths};
use base64::prelude::*;

const USUAL_FOLDER: &str = "/srv/kubernetes/assets";

impl Draft<'_> {
    pub(super) fn file_assets(&mut self) -> Done {
        self.must_exist.push(format!("d {USUAL_FOLDER} 0755"));
        for mut asset in self.config.sections("FileAssets") {
            let name = asset.string("name");
            let path = paths::normalised(&asset.take_text("path").unwrap_or(format!("{USUAL_FOLDER}/{name}")));
            if path == "/" || path.contains(char::is_control) {
                return Err(format!("the file asset {name:?} has no usable path"));
            }
            let content = asset.string("content");
            let bytes = if asset.is_on("isBase64") {
                let letters: String = content.split(['\r', '\n', '=']).collect();
                BASE64_STANDARD_NO_PAD
                    .decode(letters)
                    .map_err(|_| format!("the file asset {path} is not valid base64"))?
            } else {
                content.into_bytes()
            };
            let mode = u32::from_str_radix(&asset.take_text("mode").unwrap_or("0440".into()), 8);
            let mode = mode.map_err(|_| format!("the file asset {path} has no valid mode"))?;
            // Go keeps setuid and its like in other bits, so nodeup never sets them.
            self.file(&path, Content::new(bytes, mode & 0o777));
            // kOps has already left out those for other roles.
            asset.ignore(&["roles"]);
            self.done_with(asset);
        }
        if let Some(config) = self.inputs.objects.get(&gather::secret("dockerconfig")) {
            self.file("/root/.docker/config.json", Content::private(config.expose()));
        }
        Ok(())
    }
}
