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

mod addresses;
mod async_events;
mod atomics;
mod batches;
mod capabilities;
mod completions;
mod datagrams;
mod depth;
mod discovery;
mod extended_polling;
mod inline;
mod lifetimes;
mod multicast;
mod notification;
mod posting;
mod progress;
mod protection;
mod readiness;
mod regions;
mod resizing;
mod shared_queues;
mod states;
mod threads;
mod transfers;
mod unreliable;
mod window_invalidation;
mod windows;
mod xrc;

pub fn all() -> impl Iterator<Item = Case> {
    macro_rules! topics {
        ($($topic:ident),* $(,)?) => { [$((stringify!($topic), $topic::CASES)),*] };
    }
    let topics = topics![
        addresses,
        async_events,
        atomics,
        batches,
        capabilities,
        completions,
        datagrams,
        depth,
        discovery,
        extended_polling,
        inline,
        lifetimes,
        multicast,
        notification,
        posting,
        progress,
        protection,
        readiness,
        regions,
        resizing,
        shared_queues,
        states,
        threads,
        transfers,
        unreliable,
        window_invalidation,
        windows,
        xrc,
    ];
    topics
        .into_iter()
        .flat_map(|(topic, cases)| cases.iter().map(move |&(name, run)| Case { topic, name, run }))
}
