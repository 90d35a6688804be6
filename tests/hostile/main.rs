//! A guest that means harm does it only to itself.

mod seeded;
