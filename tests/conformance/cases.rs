//! The cases, by topic. Each is named after the promise that it holds the verbs to.

use std::fmt;

use verbring_fixture::Rig;

#[derive(Clone, Copy)]
pub struct Case {
    topic: &'static str,
    name: &'static str,
    pub run: fn(&Rig),
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}::{}", self.topic, self.name)
    }
}

/// Lists a topic's cases. One that is left out is dead code, which the compiler reports.
macro_rules! cases {
    ($($function:ident),* $(,)?) => {
        pub const CASES: &[(&str, fn(&Rig))] = &[$((stringify!($function), $function)),*];
    };
}

mod atomics;
mod completions;
mod depth;
mod discovery;
mod inline;
mod lifetimes;
mod posting;
mod progress;
mod protection;
mod readiness;
mod states;
mod threads;
mod transfers;

pub fn all() -> impl Iterator<Item = Case> {
    macro_rules! topics {
        ($($topic:ident),* $(,)?) => { [$((stringify!($topic), $topic::CASES)),*] };
    }
    let topics = topics![
        atomics,
        completions,
        depth,
        discovery,
        inline,
        lifetimes,
        posting,
        progress,
        protection,
        readiness,
        states,
        threads,
        transfers,
    ];
    topics
        .into_iter()
        .flat_map(|(topic, cases)| cases.iter().map(move |&(name, run)| Case { topic, name, run }))
}
