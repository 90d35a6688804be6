//! Debian's unmodified Open MPI, with one guest per rank and no way between them but verbs.

mod endings;
mod job;
mod memory;
mod mpirun;
mod traffic;
