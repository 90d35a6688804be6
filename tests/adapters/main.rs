//! Real adapters. What needs Soft-RoCE runs only in the lab: `.ci/run lab`.

mod choice;
mod devices;
mod failures;
mod guests;
mod memory;
mod peers;
mod providers;
mod receipts;
mod sequences;

const TRANSPORTS: [&str; 2] = ["ring", "exit"];
