//! The admin page. It uses only the public API.

mod actions;
mod client;
mod form;
mod layout;
mod overview;
mod service;
