//! Seeded mutation of good input, fed to every parser that the agent has. None may panic, and no complaint may
//! carry a control character to a terminal.

use crate::{example, inputs};
use agent_clients::etcd::Roster;
use agent_frontends::{import, native};
use agent_model::pki::{self, Authority, Certificate, ServiceAccountKey, kubeconfig};
use agent_model::text;
use agent_ports::superblock;

/// Pieces that mean something to one format or another.
pub const PIECES: &[&str] = &[
    "\"",
    "'",
    "'''",
    "\\",
    "\n",
    "\r\n",
    "\t",
    " ",
    "%",
    "%n",
    "%%",
    "$",
    "$$",
    "$(HOME)",
    "${HOME}",
    "`",
    "..",
    "../",
    "/",
    ".",
    "\x1b[2J",
    "\x1b]0;x\x07",
    "\0",
    "\x7f",
    "\u{85}",
    "\u{9b}",
    "\u{2028}",
    "\u{202e}",
    "\u{feff}",
    "\u{ffff}",
    "é",
    "İ",
    "🦀",
    "#",
    ";",
    "=",
    ":",
    ": ",
    ",",
    "-",
    "--",
    "---\n",
    "[",
    "]",
    "{",
    "}",
    "&a ",
    "*a",
    "*",
    "<<: ",
    "!!binary ",
    "|",
    "?",
    "@",
    "0",
    "-1",
    "65536",
    "4294967296",
    "99999999999999999999",
    "1e999",
    "/0",
    "/31",
    "/128",
    "::",
    "null",
    "true",
    "x",
    "\n[Service]\nExecStartPre=x\n",
];

const ROSTER: &str = r#"{"format":1,"token":"0f3a","port":2379,"snapshot":"backups/main/x.db","founders":["a"],
    "members":{"a":{"volume":"vol-01","started":true,"joins":true,"replaces":"42"}}}"#;

pub fn mutate(random: &mut fastrand::Rng, bytes: &mut Vec<u8>) {
    let start = random.usize(..=bytes.len());
    let end = (start + random.usize(..[2, 8, 60][start % 3])).min(bytes.len());
    // Replacing a whole word gets past the syntax, to the values' own parsers.
    let word = start
        + bytes[start..]
            .iter()
            .take_while(|byte| byte.is_ascii_alphanumeric())
            .count();
    let piece = PIECES[random.usize(..PIECES.len())].bytes();
    match random.u8(..8) {
        0 => drop(bytes.drain(start..end)),
        1 => drop(bytes.splice(start..end, [random.u8(..)])),
        2 => {
            let (copy, at) = (bytes[start..end].to_vec(), random.usize(..=bytes.len()));
            drop(bytes.splice(at..at, copy));
        }
        3 => drop(bytes.splice(start..start, piece)),
        4 if start.is_multiple_of(8) => bytes.truncate(start),
        _ => drop(bytes.splice(start..word, piece)),
    }
}

pub fn is_printable(text: &str) -> bool {
    !text.contains(|c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}'))
}

/// Returns whether the input was accepted.
fn parse(kind: usize, bytes: &[u8]) -> bool {
    let lossy = String::from_utf8_lossy(bytes);
    let complaints = match kind {
        0 => match native::load("cluster.toml", bytes) {
            Ok(checked) => checked
                .config
                .groups
                .keys()
                .filter_map(|it| inputs::rendered(&checked.config, it).err())
                .collect(),
            Err(problems) => problems.iter().map(ToString::to_string).collect(),
        },
        1..4 => Vec::from_iter(
            agent_frontends::boot::UserData::read(bytes)
                .err()
                .map(|it| it.to_string()),
        ),
        4 => Vec::from_iter(import::kops("manifests", bytes).err().map(|it| it.to_string())),
        5 => {
            _ = (
                Certificate::parse(&lossy),
                ServiceAccountKey::parse(bytes),
                pki::parse_ca(bytes),
            );
            Vec::from_iter(Authority::parse(bytes).err())
        }
        6 => Vec::from_iter(Roster::parse(bytes).err().map(|why| text::printable(&why))),
        _ => {
            _ = (
                agent_ports::name_servers(&lossy),
                kubeconfig::embedded(bytes),
                superblock::recognise(&bytes.repeat(40)),
            );
            Vec::from_iter(
                pki::parse_token(bytes)
                    .err()
                    .map(|why| text::printable(&format!("{why}{lossy}"))),
            )
        }
    };
    assert!(complaints.iter().all(|it| is_printable(it)), "{complaints:?}");
    complaints.is_empty()
}

/// Returns how many of the inputs were accepted.
pub fn run(seed: u64, count: usize) -> usize {
    let (boot, authority) = (example::boot_config("nodes"), inputs::authority().pem());
    let (user_data, mime) = (
        example::user_data("nodes"),
        inputs::mime(&[(agent_frontends::boot::MIME_TYPE, boot.as_bytes())]),
    );
    let texts = [
        inputs::EVERY_KEY,
        &boot,
        &user_data,
        "",
        inputs::MANIFESTS,
        authority.expose(),
        ROSTER,
        example::TOKEN,
    ];
    let mut random = fastrand::Rng::with_seed(seed);
    let one = |number: &usize| {
        let kind = [0, 0, 0, 0, 0, 1, 2, 3, 4, 4, 4, 5, 6, 7][number % 14];
        let mut bytes = if kind == 3 { mime.clone() } else { texts[kind].into() };
        (0..random.usize(1..4)).for_each(|_| mutate(&mut random, &mut bytes));
        let accepted = std::panic::catch_unwind(|| parse(kind, &bytes));
        accepted.unwrap_or_else(|_| panic!("seed {seed}, on this input: {:?}", String::from_utf8_lossy(&bytes)))
    };
    (0..count).filter(one).count()
}
