//! The headers that advertise a limit.

mod ietf;
mod openai;
mod writer;

pub(crate) use self::writer::{HeaderWriter, Nesting, PendingHeaders};
