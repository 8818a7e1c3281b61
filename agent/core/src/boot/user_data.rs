//! Finding boot configs in user data.
//!
//! User data often holds secrets, so no error here quotes it.

use super::{Boot, BootConfig};
use crate::config::Problem;
use crate::eks::NodeConfig;
use crate::kops::KubeEnv;
use crate::{paths, text, yaml};
use base64::prelude::*;
use mail_parser::{MessageParser, MimeHeaders};
use serde::Deserialize;
use std::io::Read;

pub const MIME_TYPE: &str = "application/vnd.bootstrap-agent+toml";
const EKS_MIME_TYPE: &str = "application/node.eks.aws";
const USER_DATA: &str = "user data";
const CLOUD_CONFIG: &str = "the user data's cloud-config";
/// EC2 allows 16 KB of user data. These bound what it may unpack to, all parts together.
const LARGEST: usize = 1 << 20;
const DEEPEST: usize = 4;
const MOST_PARTS: usize = 100;

/// What user data holds for the agent.
#[derive(Default)]
pub struct UserData {
    /// At most one, once all is read.
    pub(super) own: Vec<BootConfig>,
    /// The text of kOps' `kube_env.yaml`.
    kops: Option<String>,
    /// The texts of NodeConfigs, in order.
    pub(crate) eks: Vec<String>,
}

impl UserData {
    pub fn read(user_data: &[u8]) -> Result<Self, Problem> {
        let (room, mut found) = (&mut Room(LARGEST), Self::default());
        let bytes = room.unpack(user_data)?;
        let decoded = text::decode(&bytes);
        let text = decoded.clone().unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into_owned());
        let text = text.trim_start();
        let starts = |prefix: &str| text.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix));
        if ["content-type:", "mime-version:", "from "].into_iter().any(starts) {
            // With a binary part, it is not text as a whole.
            let raw = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).trim_ascii_start();
            // To MIME, a line of blanks does not end the headers.
            let trimmed: String = text.lines().flat_map(|line| [line.trim_end(), "\n"]).collect();
            found = from_mime(if decoded.is_ok() { trimmed.as_bytes() } else { raw }, room)?;
        } else if starts("#cloud-config") {
            found.own = from_cloud_config(text, room)?;
        } else if starts("#!") {
            found.kops = from_script(text, room)?;
        } else if !starts("#") && text.contains("write_files:") || starts("# cloud-config") {
            let problem = Problem::new(USER_DATA, "it looks like cloud-config, which cloud-init would ignore as it is");
            return Err(problem.suggest("make its first line exactly #cloud-config"));
        } else if !starts("#cloud-") && !starts("## template") {
            if NodeConfig::is_in(text) {
                found.eks.push(text.into());
            } else if text.lines().any(names_our_key) {
                found.own.push(BootConfig::parse(USER_DATA, &bytes)?);
            }
        }
        found.own.dedup();
        match found.own.len() {
            0 | 1 => Ok(found),
            count => {
                Err(Problem::new(USER_DATA, format!("it holds {count} different boot configs")).suggest("keep one"))
            }
        }
    }

    pub fn own(&self) -> Option<Boot> {
        self.own.first().cloned().map(Boot::Own)
    }

    pub fn is_kops(&self) -> bool {
        self.kops.is_some()
    }

    pub fn kops(&self) -> Result<Option<Boot>, Problem> {
        let kops = self.kops.as_ref().map(|text| KubeEnv::parse("kube_env.yaml in the user data", text));
        Ok(kops.transpose()?.map(|kops| Boot::Kops { kops }))
    }

    /// With `later` merged over its own NodeConfigs.
    pub fn eks(&self, later: Vec<String>) -> Result<Option<Boot>, Problem> {
        Ok(NodeConfig::merged([self.eks.clone(), later].concat())?.map(|eks| Boot::Eks { eks }))
    }
}

/// kOps' script has the file as a here-document, or compressed in an `echo`.
fn from_script(script: &str, room: &mut Room) -> Result<Option<String>, Problem> {
    const END: &str = "__EOF_KUBE_ENV";
    let mut lines = script.lines().map(str::trim_end).skip_while(|line| !line.contains("> conf/kube_env.yaml"));
    let Some(first) = lines.next() else { return Ok(None) };
    Ok(Some(match first.split('"').nth(1) {
        Some(packed) => String::from_utf8_lossy(&room.unpack(packed.as_bytes())?).into(),
        None => lines.take_while(|line| *line != END).flat_map(|line| [line, "\n"]).collect(),
    }))
}

fn names_our_key(line: &str) -> bool {
    line.split_once(['=', ':']).is_some_and(|(key, _)| matches!(key.trim().trim_matches('"'), "store" | "group"))
}

/// How much may still be unpacked.
struct Room(usize);

impl Room {
    fn take(&mut self, bytes: usize) -> Result<(), Problem> {
        self.0 = self.0.saturating_sub(bytes);
        if self.0 > 0 { Ok(()) } else { Err(Problem::new(USER_DATA, "it unpacks to more than the limit of 1 MiB")) }
    }

    /// Removes layers of gzip and base64. Neither TOML nor MIME nor YAML is valid base64.
    fn unpack(&mut self, packed: &[u8]) -> Result<Vec<u8>, Problem> {
        if packed.len() > LARGEST {
            self.take(packed.len())?;
        }
        let mut bytes = packed.to_vec();
        for _ in 0..=DEEPEST {
            let letters = text::decode(&bytes).map(|text| text.split_whitespace().collect::<String>());
            bytes = match letters.map(|letters| BASE64_STANDARD.decode(letters)) {
                _ if bytes.starts_with(&[0x1f, 0x8b]) => self.gunzip(&bytes)?,
                Ok(Ok(decoded)) if !decoded.is_empty() => decoded,
                _ => return Ok(bytes),
            };
        }
        Err(Problem::new(USER_DATA, format!("it is past the limit of {DEEPEST} layers of gzip and base64")))
    }

    fn gunzip(&mut self, bytes: &[u8]) -> Result<Vec<u8>, Problem> {
        let mut plain = Vec::new();
        let read = flate2::read::MultiGzDecoder::new(bytes).take(self.0 as u64).read_to_end(&mut plain);
        self.take(plain.len())?;
        read.map(|_| plain).map_err(|error| Problem::new(USER_DATA, format!("its gzip stream is damaged: {error}")))
    }
}

fn from_mime(bytes: &[u8], room: &mut Room) -> Result<UserData, Problem> {
    let too_many = || Problem::new(USER_DATA, format!("it is past the limit of {MOST_PARTS} MIME parts"));
    // Counted before parsing too, since parts can nest, and the parser follows them to any depth.
    if bytes.windows(13).filter(|word| word.eq_ignore_ascii_case(b"content-type:")).count() > 10 * MOST_PARTS {
        return Err(too_many());
    }
    let message =
        MessageParser::default().parse(bytes).ok_or_else(|| Problem::new(USER_DATA, "its MIME is damaged"))?;
    if message.parts.len() > MOST_PARTS {
        return Err(too_many());
    }
    let mut found = UserData::default();
    for part in message.parts.iter().filter(|part| !part.is_multipart()) {
        let kind = part.content_type().map(|kind| format!("{}/{}", kind.ctype(), kind.subtype().unwrap_or_default()));
        let kind = kind.unwrap_or_default().to_ascii_lowercase();
        if kind == MIME_TYPE {
            found.own.push(BootConfig::parse("the user data's MIME part", &room.unpack(part.contents())?)?);
        } else if let Some(text) = room.unpack(part.contents()).ok().and_then(|bytes| text::decode(&bytes).ok()) {
            if kind == EKS_MIME_TYPE {
                found.eks.push(text);
            } else if kind == "text/cloud-config" || text.trim_start().starts_with("#cloud-config") {
                found.own.extend(from_cloud_config(&text, room)?);
            } else if let Some(kube_env) = from_script(&text, room)? {
                found.kops = Some(kube_env);
            }
        } else if kind == EKS_MIME_TYPE {
            room.take(0)?;
            return Err(Problem::new(USER_DATA, format!("its part of type {EKS_MIME_TYPE} is not text")));
        }
        // Another program's part may be damaged, but one that is too large could hide ours.
        room.take(0)?;
    }
    Ok(found)
}

/// Reads the file that cloud-init is going to write, so that the agent need not wait for it.
fn from_cloud_config(text: &str, room: &mut Room) -> Result<Vec<BootConfig>, Problem> {
    #[derive(Deserialize)]
    struct CloudConfig {
        #[serde(default)]
        write_files: Vec<WriteFile>,
    }
    #[derive(Deserialize)]
    struct WriteFile {
        #[serde(default)]
        path: String,
        content: Option<Content>,
        #[serde(default)]
        append: serde_json::Value,
    }
    /// Only our own file's content has to be text.
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Content {
        Text(String),
        Other(serde::de::IgnoredAny),
    }

    if !text.contains(paths::BOOT_CONFIG) {
        return Ok(Vec::new());
    }
    let documents: Vec<CloudConfig> = yaml::documents(CLOUD_CONFIG, text).map_err(|error| match error {
        yaml::Error::OverLimit(problem) => problem,
        yaml::Error::Invalid(Problem { line, .. }) => {
            let problem = Problem::new(CLOUD_CONFIG, "this is not valid cloud-config YAML");
            Problem { line, ..problem.suggest("check it with `cloud-init schema --config-file FILE`") }
        }
    })?;
    // cloud-init writes them in order, so the last one stays.
    // A file that is built up in pieces is left for cloud-init to write.
    let last =
        documents.into_iter().flat_map(|config| config.write_files).rfind(|file| file.path == paths::BOOT_CONFIG);
    let appends = |file: &WriteFile| {
        let word = file.append.to_string().trim_matches('"').to_ascii_lowercase();
        ["true", "yes", "on", "1"].contains(&word.as_str())
    };
    match last.filter(|file| !appends(file)).and_then(|file| file.content) {
        Some(Content::Text(content)) => {
            Ok(vec![BootConfig::parse("agent.toml in the user data", &room.unpack(content.as_bytes())?)?])
        }
        Some(Content::Other(_)) | None => Ok(Vec::new()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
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

    fn cloud_config(content: &str) -> String {
        format!("#cloud-config\nwrite_files:\n  - path: {}\n    {content}\nruncmd: [[a, b]]\n", paths::BOOT_CONFIG)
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
                let found = BootConfig::from_user_data(&user_data);
                assert_eq!(found, Ok(expected.clone()), "{}", String::from_utf8_lossy(&form));
            }
        }
    }

    #[test]
    fn user_data_for_others_is_no_error() {
        for user_data in ["", "#!/bin/sh\ngroup=wheel\n", "#cloud-config\npackages: [\n", "kind: NodeConfig\n"] {
            assert_eq!(BootConfig::from_user_data(user_data.as_bytes()), Ok(None), "{user_data}");
        }
    }

    #[test]
    fn bad_user_data_is_refused_with_its_cause() {
        let error = |user_data: &[u8]| BootConfig::from_user_data(user_data).unwrap_err().to_string();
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
        assert!(broken.contains("not valid cloud-config") && !broken.contains("hunter2"), "{broken}");
    }
}
