//! Runs one program as a KVM guest.
