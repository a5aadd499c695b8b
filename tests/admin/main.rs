//! The admin page: its jobs in a browser, and its answers to requests that no browser should make.

mod browser;
mod jobs;
mod operator;
mod requests;
mod truth;
