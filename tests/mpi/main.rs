//! Unmodified Open MPI and MPICH, with one guest per rank.

mod debugging;
mod defaults;
mod endings;
mod job;
mod memory;
mod mpirun;
mod traffic;
