//! The structures and constants of `<infiniband/verbs.h>` on x86-64, under their C names.
//!
//! Pointers are `u64`, since the host must never follow one, and padding is spelled out.
#![allow(non_camel_case_types, missing_docs, reason = "the verbs manual pages describe these")]

mod attributes;
pub mod cm;
mod constants;
mod creation;
mod extended;
pub mod names;
mod objects;
mod work;

pub use attributes::*;
pub use constants::*;
pub use extended::*;
pub use objects::*;
pub use work::*;

/// Asserts a structure's size and some of its offsets.
macro_rules! layout {
    ($name:ty, $size:literal $(, $field:ident = $offset:literal)*) => {
        const _: () = {
            assert!(size_of::<$name>() == $size);
            $(assert!(core::mem::offset_of!($name, $field) == $offset);)*
        };
    };
}

/// Declares C structures, each with its size and some of its offsets.
macro_rules! structures {
    ($(
        $(#[$attribute:meta])*
        $name:ident ($($layout:tt)*) { $($(#[$doc:meta])* $field:ident: $type:ty),* $(,)? }
    )*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(C)]
        pub struct $name { $($(#[$doc])* pub $field: $type),* }

        impl Default for $name {
            #[inline(always)]
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }

        $crate::verbs::layout!($name, $($layout)*);
    )*};
}

pub(crate) use layout;
use structures;
