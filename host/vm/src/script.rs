//! The `#!` line of a script, read by Linux's rules.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// How much of a file's start Linux looks at.
pub const HEAD_LEN: usize = 256;

#[derive(Debug, PartialEq, Eq)]
pub struct Interpreter {
    pub path: OsString,
    /// The rest of the line, as one word.
    pub argument: Option<OsString>,
}

fn is_blank(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

fn trim(text: &[u8]) -> &[u8] {
    let start = text.iter().position(|byte| !is_blank(byte)).unwrap_or(text.len());
    let end = text.iter().rposition(|byte| !is_blank(byte)).map_or(start, |last| last + 1);
    &text[start..end]
}

/// Reads the `#!` line in `head`, the first [`HEAD_LEN`] bytes of a file. Returns `None` if there is
/// no such line, or if the interpreter's path does not end within `head`.
pub fn interpreter(head: &[u8]) -> Option<Interpreter> {
    let text = head.strip_prefix(b"#!")?;
    let end = text.iter().position(|byte| matches!(byte, b'\n' | 0));
    let line = trim(&text[..end.unwrap_or(text.len())]);
    let (path, rest) = line.split_at(line.iter().position(is_blank).unwrap_or(line.len()));
    let is_cut_short =
        end.is_none() && head.len() == HEAD_LEN && text.ends_with(path) && rest.is_empty();
    if path.is_empty() || is_cut_short {
        return None;
    }
    let argument = Some(trim(rest)).filter(|argument| !argument.is_empty());
    let owned = |bytes| OsStr::from_bytes(bytes).to_owned();
    Some(Interpreter { path: owned(path), argument: argument.map(owned) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(path: &str, argument: Option<&str>) -> Option<Interpreter> {
        Some(Interpreter { path: path.into(), argument: argument.map(Into::into) })
    }

    #[test]
    fn the_rest_of_the_line_is_one_argument() {
        assert_eq!(interpreter(b"#!/bin/sh\necho a"), named("/bin/sh", None));
        assert_eq!(interpreter(b"#!/bin/sh"), named("/bin/sh", None));
        assert_eq!(interpreter(b"#! /bin/env \t-S a  b \n"), named("/bin/env", Some("-S a  b")));
    }

    #[test]
    fn a_missing_or_cut_name_is_none() {
        assert_eq!(interpreter(b"#!  \n/bin/sh"), None);
        assert_eq!(interpreter(b"/bin/sh\n"), None);
        assert_eq!(interpreter(&[b"#!", &[b'a'; HEAD_LEN - 2][..]].concat()), None);
    }
}
