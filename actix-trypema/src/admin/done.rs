//! What the last action was, on its way to the next page.
//!
//! It travels in a cookie that the page deletes, so a reload shows no old notice. It says only what was
//! asked for. The page reads from the backend what is so.

use actix_web::{HttpRequest, http::header::COOKIE};

use super::text::name;

const NAME: &str = "rate-limits-done";
const ATTRIBUTES: &str = "HttpOnly; SameSite=Strict";

#[derive(Default)]
pub struct Done {
    pub action: String,
    /// The namespace, the range or the client's key.
    pub subject: String,
}

impl Done {
    pub fn new(action: &str, subject: &str) -> Self {
        Self { action: name(action), subject: name(subject) }
    }

    pub fn of(request: &HttpRequest) -> Option<Self> {
        let lines = request.headers().get_all(COOKIE).filter_map(|line| line.to_str().ok());
        let mut cookies = lines.flat_map(|line| line.split(';'));
        let value =
            cookies.find_map(|cookie| cookie.trim().strip_prefix(NAME)?.strip_prefix('='))?;
        value.split_once(':').map(|(action, subject)| Self::new(action, subject))
    }

    pub fn cookie(&self) -> String {
        format!("{NAME}={}:{}; Max-Age=30; {ATTRIBUTES}", self.action, self.subject)
    }

    pub fn deletion() -> String {
        format!("{NAME}=; Max-Age=0; {ATTRIBUTES}")
    }
}
