//! The value of uhyve's `--verbs`.

use std::str::FromStr;

/// The words that may follow the adapter's name.
const SETTINGS: &str = "transport=ring, transport=exit or no-direct";

/// `ADAPTER[,transport=ring|exit][,no-direct]`, with the meanings of `verbring run`'s options.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Options {
    pub(crate) adapter: String,
    pub(crate) rings: bool,
    pub(crate) direct: bool,
}

impl FromStr for Options {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut words = text.split(',');
        let adapter = words.next().filter(|name| !name.is_empty() && !name.contains('='));
        let adapter =
            adapter.ok_or("begin with an adapter: auto, soft0, soft-eth or a real one's name")?;
        let mut options = Self { adapter: adapter.into(), rings: true, direct: true };
        for word in words {
            match word {
                "transport=ring" => options.rings = true,
                "transport=exit" => options.rings = false,
                "no-direct" => options.direct = false,
                _ => return Err(format!("{word:?} is not {SETTINGS}")),
            }
        }
        Ok(options)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_follow_the_adapter() {
        let options = |rings, direct| Ok(Options { adapter: "rxe0".into(), rings, direct });
        assert_eq!("rxe0".parse(), options(true, true));
        assert_eq!("rxe0,transport=exit".parse(), options(false, true));
        assert_eq!("rxe0,no-direct,transport=ring".parse(), options(true, false));
        for bad in ["", ",no-direct", "transport=exit", "rxe0,", "rxe0,transport=fast"] {
            assert!(bad.parse::<Options>().is_err(), "{bad}");
        }
    }
}
