//! What the forms of a client's view do.

use std::time::{Duration, SystemTime};

use super::{
    form::{Form, Mistake},
    text::{length, number},
};
use crate::{Client, ClientError, Registry, trypema::WindowSize};

pub async fn carry_out(registry: &Registry, form: &Form) -> Result<Client, Mistake> {
    let client = registry.listed_client(form.get("namespace"), form.get("client"))?;
    match form.get("action") {
        "reset" => client.reset().await?,
        "unblock" => client.unblock().await?,
        "clear" => client.clear_limit().await?,
        "block" => client.block(form.duration("length")?).await?,
        "override" => set_limit(&client, form).await?,
        "grant" => {
            let is_for_good = form.get("length").trim().eq_ignore_ascii_case("never");
            let lasts = (!is_for_good).then(|| form.duration("length")).transpose()?;
            let expires = lasts.and_then(|lasts| SystemTime::now().checked_add(lasts));
            client.grant(form.get("id"), form.number("amount")?, expires).await?;
        }
        _ => return Err(Mistake::general("the page has no such action")),
    }
    Ok(client)
}

async fn set_limit(client: &Client, form: &Form) -> Result<(), Mistake> {
    let (limit, seconds) = (form.number("limit")?, form.duration("window")?.as_secs());
    let windows = client.usage().await?.windows;
    let own = windows.iter().find(|it| it.window == Duration::from_secs(seconds));
    if let Some((bucket, refill)) = own.and_then(|it| Some((it, it.refill?))) {
        let (new, window) = (number(limit), length(bucket.window));
        let size =
            bucket.limit.map(|size| format!(" in place of {}", number(size))).unwrap_or_default();
        form.confirm(format!(
            "its bucket would hold {new}{size}, and refill {new} in {window} in place of {}",
            number(refill)
        ))?;
    }
    let window = WindowSize::seconds(seconds).map_err(|it| Mistake::in_field("window", it))?;
    Ok(client.set_limit(window, limit).await?)
}

impl From<ClientError> for Mistake {
    fn from(error: ClientError) -> Self {
        match error {
            ClientError::Backend(failure) => Self::of_backend(failure),
            ClientError::InvalidDuration => Self::in_field("length", error),
            error => Self::general(error),
        }
    }
}
