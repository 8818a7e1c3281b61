//! The boot config, and finding it in user data.
//!
//! User data often holds secrets, so no error here quotes it.

use crate::config::{Problem, Source};
use crate::names::GroupName;
use crate::store::StoreUrl;
use crate::{paths, text};
use base64::prelude::*;
use mail_parser::{MessageParser, MimeHeaders};
use serde::{Deserialize, Serialize};
use std::io::Read;

pub const MIME_TYPE: &str = "application/vnd.bootstrap-agent+toml";
const USER_DATA: &str = "user data";
/// EC2 allows 16 KB of user data. These bound what it may unpack to.
const LARGEST: u64 = 1 << 20;
const DEEPEST: usize = 4;
const MOST_PARTS: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BootConfig {
    pub store: StoreUrl,
    pub group: GroupName,
}

impl BootConfig {
    pub fn parse(file: &str, bytes: &[u8]) -> Result<Self, Problem> {
        Source::new(file, bytes)?.parse()
    }

    /// `None` if the user data is meant for something else.
    pub fn from_user_data(user_data: &[u8]) -> Result<Option<Self>, Problem> {
        let bytes = unpack(user_data)?;
        let text = text::decode(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into_owned());
        let text = text.trim_start();
        let starts = |prefix: &str| text.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix));
        let mut found = if ["content-type:", "mime-version:", "from "].into_iter().any(starts) {
            // Parts may be binary, so the decoded text serves only if the bytes cannot.
            let raw = bytes.trim_ascii_start();
            from_mime(if raw.first().is_some_and(u8::is_ascii_alphabetic) { raw } else { text.as_bytes() })?
        } else if starts("#cloud-config") {
            from_cloud_config(text)?
        } else if !starts("#") && text.contains("write_files:") || starts("# cloud-config") {
            let problem = Problem::new(USER_DATA, "it looks like cloud-config, which cloud-init would ignore as it is");
            return Err(problem.suggest("make its first line exactly #cloud-config"));
        } else if !starts("#!") && !starts("#cloud-") && !starts("## template") && text.lines().any(names_our_key) {
            vec![Self::parse(USER_DATA, &bytes)?]
        } else {
            Vec::new()
        };
        found.dedup();
        match found.len() {
            0 | 1 => Ok(found.pop()),
            count => {
                Err(Problem::new(USER_DATA, format!("it holds {count} different boot configs")).suggest("keep one"))
            }
        }
    }
}

fn names_our_key(line: &str) -> bool {
    line.split_once(['=', ':']).is_some_and(|(key, _)| matches!(key.trim().trim_matches('"'), "store" | "group"))
}

/// Removes layers of gzip and base64. Neither TOML nor MIME nor YAML is valid base64.
fn unpack(packed: &[u8]) -> Result<Vec<u8>, Problem> {
    let mut bytes = packed.to_vec();
    for _ in 0..=DEEPEST {
        let letters = text::decode(&bytes).map(|text| text.split_whitespace().collect::<String>());
        bytes = match letters.map(|letters| BASE64_STANDARD.decode(letters)) {
            _ if bytes.starts_with(&[0x1f, 0x8b]) => gunzip(&bytes)?,
            Ok(Ok(decoded)) if !decoded.is_empty() => decoded,
            _ => return Ok(bytes),
        };
    }
    Err(Problem::new(USER_DATA, format!("it has more than {DEEPEST} layers of gzip and base64")))
}

fn gunzip(bytes: &[u8]) -> Result<Vec<u8>, Problem> {
    let mut plain = Vec::new();
    match flate2::read::MultiGzDecoder::new(bytes).take(LARGEST + 1).read_to_end(&mut plain) {
        Ok(length) if length as u64 <= LARGEST => Ok(plain),
        Ok(_) => Err(Problem::new(USER_DATA, "it unpacks to more than the limit of 1 MiB")),
        Err(error) => Err(Problem::new(USER_DATA, format!("its gzip stream is damaged: {error}"))),
    }
}

fn from_mime(bytes: &[u8]) -> Result<Vec<BootConfig>, Problem> {
    let message =
        MessageParser::default().parse(bytes).ok_or_else(|| Problem::new(USER_DATA, "its MIME is damaged"))?;
    if message.parts.len() > MOST_PARTS {
        return Err(Problem::new(USER_DATA, format!("it has more than {MOST_PARTS} MIME parts")));
    }
    let mut found = Vec::new();
    for part in message.parts.iter().filter(|part| !part.is_multipart()) {
        let kind = part.content_type().map(|kind| format!("{}/{}", kind.ctype(), kind.subtype().unwrap_or_default()));
        let kind = kind.unwrap_or_default().to_ascii_lowercase();
        if kind == MIME_TYPE {
            found.push(BootConfig::parse("the user data's MIME part", &unpack(part.contents())?)?);
        } else if let Some(text) = unpack(part.contents()).ok().and_then(|bytes| text::decode(&bytes).ok())
            && (kind == "text/cloud-config" || text.trim_start().starts_with("#cloud-config"))
        {
            found.extend(from_cloud_config(&text)?);
        }
    }
    Ok(found)
}

/// Reads the file that cloud-init is going to write, so that the agent need not wait for it.
fn from_cloud_config(text: &str) -> Result<Vec<BootConfig>, Problem> {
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
        append: bool,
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
    let config: CloudConfig = serde_saphyr::from_str(text).map_err(|error| {
        let line = error.location().map(|location| location.line() as usize);
        let problem = Problem::new("the user data's cloud-config", "this is not valid cloud-config YAML");
        Problem { line, ..problem.suggest("check it with `cloud-init schema --config-file FILE`") }
    })?;
    // cloud-init writes them in order, so the last one stays.
    // A file that is built up in pieces is left for cloud-init to write.
    let last = config.write_files.into_iter().rfind(|file| file.path == paths::BOOT_CONFIG);
    match last.filter(|file| !file.append).and_then(|file| file.content) {
        Some(Content::Text(content)) => {
            Ok(vec![BootConfig::parse("agent.toml in the user data", &unpack(content.as_bytes())?)?])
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
