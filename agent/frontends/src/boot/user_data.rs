//! Finding boot configs in user data.
//!
//! User data often holds secrets, so no error here quotes it.

use super::cloud_config::{self, WrittenFiles};
use super::parts::{self, Kind, Part};
use super::unpack::UnpackBudget;
use super::{Boot, USER_DATA, scripts};
use crate::boot_config::BootConfig;
use crate::eks::{self, NodeConfig};
use crate::kops::KubeEnv;
use agent_model::problem::Problem;
use agent_model::text;
use agent_ports::paths;
use std::collections::BTreeMap;

/// The files of `/etc/eks/nodeadm.d`, by name.
pub type DropIns = BTreeMap<String, Vec<u8>>;

/// What user data holds for the agent.
#[derive(Default)]
pub struct UserData {
    own: Option<BootConfig>,
    /// The text of kOps' `kube_env.yaml`.
    kops: Option<String>,
    /// The texts of NodeConfigs, in order.
    node_configs: Vec<String>,
    /// A NodeConfig in a place where nodeadm would not look.
    misplaced: Option<Problem>,
    scripts: Vec<String>,
    written_files: WrittenFiles,
    has_parts_for_cloud_init: bool,
}

impl UserData {
    pub fn read(user_data: &[u8]) -> Result<Self, Problem> {
        let mut budget = UnpackBudget::default();
        let mut found = Self::default();
        let mut own_configs = Vec::new();
        for part in parts::split(user_data, &mut budget)? {
            match part.kind {
                Kind::BootConfig => own_configs.push(BootConfig::parse(part.name(), part.text.as_bytes())?),
                Kind::NodeConfig if !part.is_nested => found.node_configs.push(part.text),
                Kind::NodeConfig | Kind::Unknown => found.note_if_misplaced(&part),
                Kind::CloudConfig | Kind::Script | Kind::ForCloudInit => {
                    found.add_cloud_init_part(part, &mut budget)?
                }
            }
        }
        if let Some(bytes) = found.written_files.boot_config() {
            own_configs.push(BootConfig::parse("agent.toml in the user data", &bytes)?);
        }
        own_configs.dedup();
        if own_configs.len() > 1 {
            let message = format!("it holds {} different boot configs", own_configs.len());
            return Err(Problem::new(USER_DATA, message).suggest("keep one"));
        }
        found.own = own_configs.pop();
        Ok(found)
    }

    fn add_cloud_init_part(&mut self, part: Part, budget: &mut UnpackBudget) -> Result<(), Problem> {
        self.has_parts_for_cloud_init = true;
        if part.kind == Kind::CloudConfig {
            self.note_if_misplaced(&part);
            if let Some(config) = cloud_config::decode(&part.text)? {
                self.written_files.add_part(&part, &config, budget)?;
                self.scripts.push(cloud_config::script(&config));
            }
        } else if part.kind == Kind::Script {
            if let Some(kube_env) = scripts::kube_env(&part.text, budget)? {
                self.kops = Some(kube_env);
            }
            self.scripts.push(part.text);
        }
        Ok(())
    }

    fn note_if_misplaced(&mut self, part: &Part) {
        if NodeConfig::is_in(&part.text) {
            let problem = Problem::new(USER_DATA, "it has a NodeConfig in a part that nodeadm would pass over");
            let advice = format!(
                "make it a part of the outermost MIME message, with the type {}",
                eks::MIME_TYPE
            );
            self.misplaced = Some(problem.suggest(advice));
        }
    }

    pub fn own(&self) -> Option<Boot> {
        self.own.clone().map(Boot::Own)
    }

    pub fn is_kops(&self) -> bool {
        self.kops.is_some()
    }

    pub fn kops(&self) -> Result<Option<Boot>, Problem> {
        let kops = self
            .kops
            .as_ref()
            .map(|text| KubeEnv::parse("kube_env.yaml in the user data", text));
        Ok(kops.transpose()?.map(|kops| Boot::Kops { kops }))
    }

    /// Whether cloud-init has something to write or to run.
    pub fn has_parts_for_cloud_init(&self) -> bool {
        self.has_parts_for_cloud_init
    }

    /// The drop-ins that cloud-init is going to write, as far as that can be told without running anything.
    pub fn foreseen_drop_ins(&self) -> DropIns {
        let mut files = self.written_files.all();
        for script in &self.scripts {
            files.extend(scripts::here_documents(script));
        }
        let folder = format!("{}/", paths::NODE_CONFIGS);
        files
            .into_iter()
            .filter_map(|(path, bytes)| Some((path.strip_prefix(&folder)?.into(), bytes)))
            .collect()
    }

    /// Whether it writes a drop-in that only running cloud-init would show.
    pub fn has_unforeseen_drop_ins(&self) -> bool {
        let foreseen = self.written_files.all();
        let is_unforeseen = |path: &str| path.starts_with(paths::NODE_CONFIGS) && !foreseen.contains_key(path);
        self.written_files.paths().any(is_unforeseen)
            || self
                .scripts
                .iter()
                .any(|script| scripts::has_unforeseen_drop_in(script))
    }

    /// The user data's NodeConfigs, with the drop-ins merged over them.
    pub fn eks(&self, drop_ins: &DropIns) -> Result<Option<Boot>, Problem> {
        if let Some(problem) = &self.misplaced {
            return Err(problem.clone());
        }
        let mut from_files = Vec::new();
        for (name, bytes) in drop_ins.iter().filter(|(name, _)| is_drop_in(name)) {
            from_files.extend(node_config_file(&format!("{}/{name}", paths::NODE_CONFIGS), bytes)?);
        }
        // As in nodeadm, each source is merged by itself first. The grouping shows where a document has a null.
        let sources = [
            NodeConfig::of_parts("NodeConfig", &self.node_configs)?,
            NodeConfig::merged(from_files),
        ];
        let config = NodeConfig::merged(sources.into_iter().flatten());
        for script in &self.scripts {
            scripts::check_for_eks(script, config.is_some())?;
        }
        if config.is_some() {
            scripts::check_generated_files(|path| self.written_files.paths().any(|written| written == path))?;
        }
        Ok(config.map(|eks| Boot::Eks { eks }))
    }
}

/// nodeadm passes over files with other endings.
pub fn is_drop_in(name: &str) -> bool {
    let name = name.to_lowercase();
    !name.contains('/') && [".yaml", ".yml", ".json"].iter().any(|ending| name.ends_with(ending))
}

/// A NodeConfig in a file, bare or in MIME parts. `None` for a file that a script or a power cut has left blank.
pub(super) fn node_config_file(path: &str, bytes: &[u8]) -> Result<Option<NodeConfig>, Problem> {
    let in_file = |problem: Problem| Problem {
        file: text::printable(path),
        ..problem
    };
    if bytes.iter().all(|byte| *byte == 0 || byte.is_ascii_whitespace()) {
        return Ok(None);
    }
    let parts = parts::split(bytes, &mut UnpackBudget::default()).map_err(in_file)?;
    // A bare file is meant for a NodeConfig whatever it looks like, so decoding it gives the best error.
    let is_node_config = |part: &Part| !part.is_in_mime || part.kind == Kind::NodeConfig;
    let texts: Vec<String> = parts.into_iter().filter(is_node_config).map(|part| part.text).collect();
    let config = NodeConfig::of_parts(path, &texts)?;
    config
        .map(Some)
        .ok_or_else(|| Problem::new(path, "it holds no NodeConfig"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::boot::MIME_TYPE;
    use base64::prelude::*;
    use std::io::Write;

    const TOML: &str = "store = \"s3://state/prod\"\ngroup = \"nodes\"\n";

    fn gzip(bytes: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    }

    fn mime(headers: &str, body: &[u8]) -> Vec<u8> {
        let start = "Content-Type: multipart/mixed; boundary=\"//\"\nMIME-Version: 1.0\n\n--//\n\
                     Content-Type: text/x-shellscript\n\n#!/bin/sh\nstore=x\n--//\n";
        [format!("{start}{headers}\n\n").as_bytes(), body, b"\n--//--\n"].concat()
    }

    fn boot_config_in(user_data: &[u8]) -> Result<Option<BootConfig>, Problem> {
        Ok(UserData::read(user_data)?.own)
    }

    fn cloud_config(content: &str) -> String {
        format!(
            "#cloud-config\nwrite_files:\n  - path: {}\n    {content}\nruncmd: [[a, b]]\n",
            paths::BOOT_CONFIG
        )
    }

    #[test]
    fn every_form_gives_the_same_config() {
        let ours = format!("Content-Type: {MIME_TYPE}");
        let packed = BASE64_STANDARD.encode(gzip(TOML.as_bytes()));
        let plain_file = cloud_config(&format!("content: |\n      {}", TOML.replace('\n', "\n      ")));
        let forms = [
            TOML.into(),
            format!("\u{feff}# ours\r\n{}", TOML.replace('\n', "\r\n")).into_bytes(),
            plain_file.clone().into_bytes(),
            cloud_config(&format!("encoding: gz+b64\n    content: {packed}")).into_bytes(),
            cloud_config(&format!("encoding: gzip\n    content: !!binary {packed}")).into_bytes(),
            format!("{plain_file}runcmd: [again]\nother: !!binary {packed}\n").into_bytes(),
            format!("#cloud-config-archive\n- '#!/bin/sh'\n- content: {plain_file:?}\n").into_bytes(),
            mime(&ours, TOML.as_bytes()),
            mime(&ours, packed.as_bytes()),
            mime(&ours, &gzip(TOML.as_bytes())),
            mime(&format!("{ours}\nContent-Transfer-Encoding: base64"), packed.as_bytes()),
            mime("Content-Type: text/cloud-config", plain_file.as_bytes()),
        ];
        let expected = Some(BootConfig::parse("clean", TOML.as_bytes()).unwrap());
        for form in forms {
            let base64 = |bytes: &[u8]| (BASE64_STANDARD.encode(bytes) + "\n").into_bytes();
            for user_data in [gzip(&form), base64(&form), base64(&gzip(&form)), form.clone()] {
                let found = boot_config_in(&user_data);
                assert_eq!(found, Ok(expected.clone()), "{}", String::from_utf8_lossy(&form));
            }
        }
    }

    #[test]
    fn cloud_config_is_judged_as_a_script_is() {
        let read = |config: &str| UserData::read(format!("#cloud-config\n{config}").as_bytes()).unwrap();
        for config in [
            "runcmd: [[cp, /opt/a.yaml, /etc/eks/nodeadm.d/a.yaml]]",
            "write_files: [{path: /etc/eks/nodeadm.d/a.yaml, append: true}]",
        ] {
            assert!(read(config).has_unforeseen_drop_ins(), "{config}");
        }
        let drop_ins = [(
            "a.yaml".into(),
            b"apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig".into(),
        )]
        .into();
        for config in [
            "bootcmd: ['echo >> /etc/containerd/config.toml']",
            "write_files: [{path: /etc/containerd/config.toml}]",
        ] {
            assert!(
                read(config).eks(&drop_ins).unwrap_err().message.contains("would undo"),
                "{config}"
            );
        }
    }

    #[test]
    fn a_flag_in_a_script_is_no_mime_boundary() {
        let script = b"#!/bin/sh\ncat << END\n--v=2\nContent-Type: application/json\n{}\nEND";
        assert!(UserData::read(&mime("Content-Type: text/x-shellscript", script)).is_ok());
    }

    #[test]
    fn user_data_for_others_is_no_error() {
        for user_data in [
            "",
            "#!/bin/sh\ngroup=wheel\n",
            "#cloud-config\npackages: [\n",
            "kind: NodeConfig\n",
        ] {
            assert_eq!(boot_config_in(user_data.as_bytes()), Ok(None), "{user_data}");
        }
    }

    #[test]
    fn bad_user_data_is_refused_with_its_cause() {
        let error = |user_data: &[u8]| boot_config_in(user_data).unwrap_err().to_string();
        assert!(
            error(b"store = \"s3://a\"\ngruop = \"x\"")
                .contains(":2: gruop: unknown key `gruop`; did you mean `group`")
        );
        assert!(error(format!("---\n{}", cloud_config("content: x")).as_bytes()).contains("exactly #cloud-config"));
        assert!(error(b"store = \"s3://a/${cluster}\"\ngroup = \"x\"").contains("template"));
        assert!(error(b"store: s3://a\ngroup: x").contains("TOML, not YAML"));
        assert!(error(&gzip(&vec![b' '; 2 << 20])).contains("limit of 1 MiB"));
        assert!(error(&gzip(TOML.as_bytes())[..20]).contains("gzip stream is damaged"));
        let broken = error(cloud_config("content: 'hunter2\n  - [").as_bytes());
        assert!(
            broken.contains("cloud-config:4: this is not valid YAML") && !broken.contains("hunter2"),
            "{broken}"
        );
    }
}
