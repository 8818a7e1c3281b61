//! Splitting user data into its parts, and telling whose each one is, as cloud-init and nodeadm do.

use super::unpack::UnpackBudget;
use super::{MIME_TYPE, USER_DATA};
use crate::eks::{self, NodeConfig};
use agent_model::problem::Problem;
use agent_model::text;
use agent_model::yaml::{self, Dialect};
use mail_parser::{MessageParser, MessagePart, MimeHeaders, PartType};

const MOST_PARTS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The agent's own.
    BootConfig,
    NodeConfig,
    CloudConfig,
    Script,
    /// An include, a template or the like, whose effect shows only once cloud-init has run.
    ForCloudInit,
    Unknown,
}

pub struct Part {
    pub kind: Kind,
    pub text: String,
    pub is_in_mime: bool,
    /// It is in an inner MIME message or an archive, where only cloud-init looks.
    pub is_nested: bool,
    /// The header `Merge-Type`, which says how a cloud-config merges with those before it.
    pub merge_type: Option<String>,
}

impl Part {
    fn new(kind: Kind, text: String) -> Self {
        Self {
            kind,
            text,
            is_in_mime: false,
            is_nested: false,
            merge_type: None,
        }
    }

    /// What errors call it.
    pub fn name(&self) -> &'static str {
        if self.is_in_mime {
            "the user data's MIME part"
        } else {
            USER_DATA
        }
    }
}

pub fn split(user_data: &[u8], budget: &mut UnpackBudget) -> Result<Vec<Part>, Problem> {
    let bytes = budget.unpack(user_data)?;
    let unmarked = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let parts = match text::decode(&bytes) {
        Ok(text) if is_mime(&text) => {
            of_mime(without_trailing_blanks_in_headers(text.trim_start()).as_bytes(), budget)?
        }
        Ok(text) => vec![bare(text)?],
        // With a binary part, it is not text as a whole.
        Err(_) if is_mime(&String::from_utf8_lossy(unmarked)) => of_mime(unmarked.trim_ascii_start(), budget)?,
        Err(why) => match bare(String::from_utf8_lossy(&bytes).into())? {
            Part {
                kind: Kind::BootConfig | Kind::NodeConfig,
                ..
            } => {
                return Err(Problem::new(USER_DATA, why).suggest("save it as UTF-8"));
            }
            part => vec![part],
        },
    };
    let mut expanded = Vec::new();
    for part in parts {
        if part.kind == Kind::ForCloudInit && starts_with(&part.text, "#cloud-config-archive") {
            expanded.extend(of_archive(&part.text)?);
        } else {
            expanded.push(part);
        }
    }
    Ok(expanded)
}

fn starts_with(text: &str, prefix: &str) -> bool {
    text.trim_start()
        .get(..prefix.len())
        .is_some_and(|start| start.eq_ignore_ascii_case(prefix))
}

fn is_header(line: &str) -> bool {
    line.split_once(':')
        .is_some_and(|(name, _)| agent_ports::names::is_word(name, "-", 100))
}

/// Whether the headers that it begins with include one of MIME's.
fn is_mime(text: &str) -> bool {
    let mut headers = text.trim_start().lines().take_while(|line| is_header(line));
    starts_with(text, "from ")
        || headers.any(|line| starts_with(line, "content-type:") || starts_with(line, "mime-version:"))
}

/// The boundaries that a MIME message declares, those of nested messages included.
struct Boundaries<'a>(Vec<&'a str>);

impl<'a> Boundaries<'a> {
    fn of(message: &'a str) -> Self {
        let value = |rest: &'a str| rest.trim_start_matches('"').split(['"', ';', '\r', '\n']).next();
        Self(
            message
                .split("boundary=")
                .skip(1)
                .filter_map(value)
                .map(str::trim_end)
                .take(MOST_PARTS)
                .collect(),
        )
    }

    fn has(&self, line: &str) -> bool {
        let Some(rest) = line.trim_end().strip_prefix("--") else {
            return false;
        };
        self.0
            .iter()
            .any(|boundary| matches!(rest.strip_prefix(boundary), Some("" | "--")))
    }
}

/// To MIME, a line of blanks does not end the headers, and editors leave such lines. The parts' own text stays as it is.
fn without_trailing_blanks_in_headers(message: &str) -> String {
    let mut result = String::new();
    let boundaries = Boundaries::of(message);
    let mut is_in_headers = true;
    for line in message.lines() {
        is_in_headers |= boundaries.has(line);
        result += if is_in_headers { line.trim_end() } else { line };
        result.push('\n');
        is_in_headers &= !line.trim().is_empty();
    }
    result
}

/// cloud-init's choice for text that declares no type.
fn kind_by_first_line(text: &str) -> Option<Kind> {
    let longest_first = [
        ("#cloud-config-", Kind::ForCloudInit),
        ("#cloud-config", Kind::CloudConfig),
        ("#cloud-boothook", Kind::Script),
        ("#!", Kind::Script),
        ("#include", Kind::ForCloudInit),
        ("#part-handler", Kind::ForCloudInit),
        ("## template", Kind::ForCloudInit),
    ];
    longest_first
        .into_iter()
        .find(|(start, _)| starts_with(text, start))
        .map(|(_, kind)| kind)
}

fn kind_of(content_type: &str, text: &str) -> Kind {
    match content_type {
        MIME_TYPE => Kind::BootConfig,
        eks::MIME_TYPE => Kind::NodeConfig,
        "text/cloud-config" => Kind::CloudConfig,
        "text/x-shellscript" => kind_by_first_line(text).unwrap_or(Kind::Script),
        "text/cloud-boothook" => Kind::Script,
        _ if content_type.starts_with("text/x-shellscript-per-") => Kind::Script,
        _ if content_type.starts_with("text/x-include") || content_type.starts_with("text/cloud-config-") => {
            Kind::ForCloudInit
        }
        "text/jinja2" | "text/part-handler" => Kind::ForCloudInit,
        _ => kind_by_first_line(text).unwrap_or(Kind::Unknown),
    }
}

/// User data that is not MIME.
fn bare(text: String) -> Result<Part, Problem> {
    let names_our_key = |line: &str| {
        line.split_once(['=', ':'])
            .is_some_and(|(key, _)| matches!(key.trim().trim_matches('"'), "store" | "group"))
    };
    let kind = match kind_by_first_line(&text) {
        // nodeadm takes any first line for a comment.
        Some(Kind::CloudConfig) | None if NodeConfig::is_in(&text) => Kind::NodeConfig,
        Some(kind) => kind,
        None if starts_with(&text, "# cloud-config") || (!starts_with(&text, "#") && text.contains("write_files:")) => {
            let problem = Problem::new(
                USER_DATA,
                "it looks like cloud-config, which cloud-init would ignore as it is",
            );
            return Err(problem.suggest("make its first line exactly #cloud-config"));
        }
        None if text.lines().any(names_our_key) => Kind::BootConfig,
        None => Kind::Unknown,
    };
    Ok(Part::new(kind, text))
}

/// Without a blank line after a part's headers, every reader takes what follows for more headers, and the part is lost.
fn check_blank_lines(message: &[u8]) -> Result<(), Problem> {
    let message = String::from_utf8_lossy(message);
    let boundaries = Boundaries::of(&message);
    let mut is_in_headers = true;
    let mut follows_content_type = false;
    for (line, number) in message.lines().zip(1..) {
        let begins_body = ["#", "--", "{", "apiVersion:", "kind:", "store"]
            .iter()
            .any(|start| line.starts_with(start));
        if is_in_headers && follows_content_type && begins_body {
            let problem = Problem::new(USER_DATA, "MIME headers have no blank line after them");
            return Err(Problem {
                line: Some(number),
                ..problem.suggest("add an empty line before this one")
            });
        }
        if line.trim().is_empty() {
            is_in_headers = false;
        } else if boundaries.has(line) {
            is_in_headers = true;
            follows_content_type = false;
        } else {
            follows_content_type |= starts_with(line, "content-type:");
        }
    }
    Ok(())
}

fn content_type(part: &MessagePart) -> String {
    let declared = part
        .content_type()
        .map(|kind| format!("{}/{}", kind.ctype(), kind.subtype().unwrap_or_default()));
    declared.unwrap_or_default().to_ascii_lowercase()
}

fn merge_type(part: &MessagePart) -> Option<String> {
    let header = |name: &str| {
        part.headers
            .iter()
            .find(|header| header.name().eq_ignore_ascii_case(name))
    };
    Some(
        header("Merge-Type")
            .or(header("X-Merge-Type"))?
            .value()
            .as_text()?
            .into(),
    )
}

fn of_mime(bytes: &[u8], budget: &mut UnpackBudget) -> Result<Vec<Part>, Problem> {
    let too_many = || Problem::new(USER_DATA, format!("it is past the limit of {MOST_PARTS} MIME parts"));
    // Counted before parsing too, since parts can nest, and the parser follows them to any depth.
    if bytes
        .windows(13)
        .filter(|word| word.eq_ignore_ascii_case(b"content-type:"))
        .count()
        > 10 * MOST_PARTS
    {
        return Err(too_many());
    }
    check_blank_lines(bytes)?;
    let message = MessageParser::default()
        .parse(bytes)
        .ok_or_else(|| Problem::new(USER_DATA, "its MIME is damaged"))?;
    if message.parts.len() > MOST_PARTS {
        return Err(too_many());
    }
    let outermost = match message.parts.first().map(|root| &root.body) {
        Some(PartType::Multipart(children)) => children.clone(),
        _ => vec![0],
    };
    let mut parts = Vec::new();
    for (part, id) in message.parts.iter().zip(0..).filter(|(part, _)| !part.is_multipart()) {
        let content_type = content_type(part);
        let not_text = |why| Problem::new(USER_DATA, format!("its part of type {content_type}: {why}"));
        let text = budget
            .unpack(part.contents())
            .and_then(|bytes| text::decode(&bytes).map_err(not_text));
        // Another program's part may be damaged, but one that is too large could hide ours.
        budget.check()?;
        let (kind, text) = match text {
            Ok(text) => (kind_of(&content_type, &text), text),
            Err(problem) if [MIME_TYPE, eks::MIME_TYPE].contains(&&*content_type) => return Err(problem),
            Err(_) => (Kind::ForCloudInit, String::new()),
        };
        let is_nested = !outermost.contains(&id);
        parts.push(Part {
            kind,
            text,
            is_in_mime: true,
            is_nested,
            merge_type: merge_type(part),
        });
    }
    Ok(parts)
}

/// `#cloud-config-archive`: a list of parts, each a text or a map with `content` and `type`.
fn of_archive(archive: &str) -> Result<Vec<Part>, Problem> {
    let documents = match yaml::load("the user data's cloud-config-archive", archive, Dialect::CloudInit) {
        Ok(documents) => documents,
        Err(yaml::Error::OverLimit(problem) | yaml::Error::Invalid(problem)) => return Err(problem),
    };
    let entries = documents
        .first()
        .and_then(|document| document.as_array())
        .into_iter()
        .flatten();
    let part = |entry: &serde_json::Value| {
        let text = entry.as_str().or(entry["content"].as_str()).unwrap_or_default();
        let kind = match entry["type"].as_str() {
            Some(content_type) => kind_of(&content_type.to_ascii_lowercase(), text),
            None => kind_by_first_line(text).unwrap_or(Kind::CloudConfig),
        };
        let merge_type = entry["Merge-Type"].as_str().map(String::from);
        Part {
            is_nested: true,
            merge_type,
            ..Part::new(kind, text.into())
        }
    };
    Ok(entries.map(part).collect())
}
