//! A guest that means harm does it only to itself.

mod fabric;
mod limits;
mod log;
mod model;
mod races;
mod seeded;
