//! Escapes, shortens and demangles names that come from a guest, so that they are safe to print.

use std::fmt::{self, Write};

/// The most bytes of one name that are shown.
const MAX_NAME: usize = 200;

/// Collects text, and escapes whatever could end a line or control a terminal. It refuses text past
/// [`MAX_NAME`], which also stops a demangler: a short symbol can stand for gigabytes.
#[derive(Default)]
struct Name {
    text: String,
    is_cut: bool,
}

impl Write for Name {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for character in text.chars() {
            if self.text.len() >= MAX_NAME {
                self.is_cut = true;
                return Err(fmt::Error);
            }
            match character {
                '\'' | '"' => self.text.push(character),
                _ => self.text.extend(character.escape_debug()),
            }
        }
        Ok(())
    }
}

/// Returns the text that `write` produces, truncated with `...` if it is too long. Returns `None`
/// if `write` fails for any other reason.
fn collect(write: impl FnOnce(&mut Name) -> fmt::Result) -> Option<String> {
    let mut name = Name::default();
    let written = write(&mut name);
    if name.is_cut {
        return Some(name.text + "...");
    }
    written.ok().map(|()| name.text)
}

/// `bytes` as one short line of printable characters.
pub fn printable(bytes: &[u8]) -> String {
    collect(|name| name.write_str(&String::from_utf8_lossy(bytes))).unwrap_or_default()
}

/// Like [`printable`], but a long path is cut at its start, so that the file name remains.
pub fn printable_path(path: &[u8]) -> String {
    match path.len().checked_sub(MAX_NAME) {
        Some(excess @ 1..) => format!("...{}", printable(&path[excess..])),
        _ => printable(path),
    }
}

/// The [`printable`] name of the Rust, C++ or C function with this symbol.
pub fn function_name(symbol: &[u8]) -> String {
    let as_rust = || {
        let demangled = rustc_demangle::try_demangle(str::from_utf8(symbol).ok()?).ok()?;
        collect(|name| write!(name, "{demangled:#}"))
    };
    let as_cpp = || {
        // Without the prefix, a C function named `f` would be taken for the type `float`.
        let parsed =
            cpp_demangle::Symbol::new(symbol.starts_with(b"_Z").then_some(symbol)?).ok()?;
        collect(|name| parsed.structured_demangle(name, &Default::default()))
    };
    as_rust().or_else(as_cpp).unwrap_or_else(|| printable(symbol))
}

pub fn hexadecimal(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_of_each_language_are_demangled() {
        assert_eq!(function_name(b"_ZN4heat5solve17h0123456789abcdefE"), "heat::solve");
        assert_eq!(function_name(b"_ZN4Grid4stepEi"), "Grid::step(int)");
        assert_eq!(function_name(b"f"), "f");
        assert_eq!(function_name(b"_Z!"), "_Z!");
    }

    #[test]
    fn nothing_that_a_terminal_obeys_is_left() {
        let name = printable("a\x1b[2J\n\u{9b}\u{202e}é".as_bytes());
        assert_eq!(name, r"a\u{1b}[2J\n\u{9b}\u{202e}é");
    }

    #[test]
    fn a_symbol_that_stands_for_a_huge_name_is_cut() {
        // Each further parameter is a template of the one before it, twice.
        let mut symbol = String::from("_Z1f1AIiiE");
        for previous in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXY".chars() {
            write!(symbol, "S_IS{previous}_S{previous}_E").unwrap();
        }
        let name = function_name(symbol.as_bytes());
        assert!(name.starts_with("f(A<int, int>, A<A<int, int>, A<int, int> >"), "{name}");
        assert_eq!(name.len(), MAX_NAME + "...".len());
    }

    #[test]
    fn a_long_path_keeps_its_file_name() {
        let path = printable_path(format!("{}heat.c", "folder/".repeat(100)).as_bytes());
        assert!(path.starts_with("...") && path.ends_with("/heat.c"), "{path}");
    }
}
