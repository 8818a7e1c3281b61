//! Text from outside: decoding it, and making it safe to show.

use sha2::{Digest, Sha256};
use similar::algorithms::{Capture, Replace, myers};

/// Decodes a file as editors save it: UTF-8, or UTF-16 with a byte-order mark, and with any line ending.
pub fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed || text.contains('\0') {
        return Err("it is not UTF-8 text");
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

pub fn sha256_hex(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// The candidate that `word` is most likely a slip for.
pub fn closest<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let word = word.to_lowercase();
    let likeness = |candidate: &str| strsim::normalized_damerau_levenshtein(&word, &candidate.to_lowercase());
    let scored = candidates.into_iter().map(|candidate| (likeness(candidate), candidate));
    scored
        .filter(|(score, _)| *score >= 0.6)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

/// The same among hundreds of similar names, where one that merely looks alike would be bad advice.
pub fn closest_by_a_letter_or_two<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let most_slips = 1 + word.len() / 14;
    let slips = |near: &str| strsim::damerau_levenshtein(&word.to_lowercase(), &near.to_lowercase());
    closest(word, candidates).filter(|near| slips(near) <= most_slips)
}

/// `a, b, c`, or `none`.
pub fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() {
        "none".into()
    } else {
        items.join(", ")
    }
}

/// The first `most` items, and then one such as `3 more` for the rest.
pub fn at_most(most: usize, mut items: Vec<String>) -> Vec<String> {
    if items.len() > most {
        let unnamed = items.split_off(most).len();
        items.push(format!("{unnamed} more"));
    }
    items
}

/// `45s`, `3m 20s` or `2h 5m`.
pub fn duration(seconds: u64) -> String {
    match seconds {
        0..60 => format!("{seconds}s"),
        60..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        3600..172_800 => format!("{}h {}m", seconds / 3600, seconds % 3600 / 60),
        _ => format!("{}d", seconds / 86_400),
    }
}

/// One line that is safe for a log or a terminal: no secrets, no control characters, bounded length.
pub fn printable(text: &str) -> String {
    const LONGEST: usize = 1200;
    let mut line = String::new();
    for (count, character) in crate::redact::secrets(text.trim()).chars().enumerate() {
        match character {
            _ if count == LONGEST => return line + "...",
            '\n' | '\t' => line.push(' '),
            // These break lines or reorder text on screen.
            '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                line.extend(character.escape_unicode())
            }
            _ if character.is_control() => line.extend(character.escape_unicode()),
            _ => line.push(character),
        }
    }
    line
}

/// The lines of a unified difference, safe to show.
pub fn difference(before: &str, after: &str) -> Vec<String> {
    let [before, after] = [before, after].map(crate::redact::secrets);
    let [before, after] = [&before, &after].map(|text| text.lines().collect::<Vec<_>>());
    // The crate's own front end links every algorithm that it has, which comes to a megabyte.
    let mut changes = Replace::new(Capture::new());
    let Ok(()) = myers::diff(&mut changes, &before, 0..before.len(), &after, 0..after.len());
    let mut lines = Vec::new();
    for hunk in similar::group_diff_ops(changes.into_inner().into_ops(), 2) {
        lines.push(similar::udiff::UnifiedHunkHeader::new(&hunk).to_string());
        lines.extend(
            hunk.iter()
                .flat_map(|op| op.iter_changes(&before, &after))
                .map(|change| format!("{}{}", change.tag(), change.value())),
        );
    }
    lines
        .iter()
        .map(|line| line.chars().take_while(|c| *c == ' ').collect::<String>() + &printable(line))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        let utf16: Vec<u8> = "\u{feff}a = 1\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [&b"a = 1\n"[..], b"\xef\xbb\xbfa = 1\r\n", b"a = 1\r", &utf16] {
            assert_eq!(decode(bytes).unwrap(), "a = 1\n");
        }
        assert!(decode(b"caf\xe9").is_err());
    }

    #[test]
    fn escape_sequences_do_not_reach_the_terminal() {
        assert_eq!(printable("a\x1b[2Jb\nc"), "a\\u{1b}[2Jb c");
    }
}
