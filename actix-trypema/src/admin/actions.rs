//! What the page's forms do, and how each is reported.

use std::time::Duration;

use actix_web::{HttpRequest, dev::ServiceRequest};

use super::form::{Form, Mistake};
use crate::{
    Client, ClientError, ConfigError, FleetError, KeyExtractor, Limit, Registry,
    trypema::WindowSize,
};

/// Returns the query of the page to show next.
pub async fn carry_out(
    registry: &Registry,
    request: &HttpRequest,
    form: &Form,
) -> Result<String, Mistake> {
    let (action, namespace, range) = (form.get("action"), form.get("namespace"), form.get("range"));
    let (done, subject) = match action {
        "look-up" => {
            return Ok(client_query(namespace, &look_up(registry, namespace, form.get("key"))?));
        }
        "publish" => {
            let limit: Limit =
                form.get("limit").parse().map_err(|it| Mistake::in_field("limit", it))?;
            registry
                .publish_limit(namespace, limit)
                .await
                .map_err(|it| of_fleet(it, Some("limit")))?;
            (action, namespace)
        }
        "withdraw" => {
            let was_there =
                registry.withdraw_limit(namespace).await.map_err(|it| of_fleet(it, None))?;
            (if was_there { action } else { "no-limit" }, namespace)
        }
        "ban" => {
            if !range.contains(|it: char| it.is_ascii_hexdigit()) {
                return Err(Mistake::in_field("range", FleetError::InvalidRange(range.into())));
            }
            let length = duration(form, "length")?;
            registry.ban(range, length).await.map_err(|it| of_fleet(it, Some("range")))?;
            (action, range)
        }
        "unban" => {
            let was_there = registry.unban(range).await.map_err(|it| of_fleet(it, None))?;
            (if was_there { action } else { "no-ban" }, range)
        }
        _ => {
            let client = manage(registry, form).await?;
            log(registry, request, form, &client.key());
            return Ok(format!("{}&done={action}", client_query(namespace, &client)));
        }
    };
    log(registry, request, form, subject);
    Ok(format!("done={done}&subject={}", name(subject)))
}

/// What the last action did, by the query that it led to.
pub fn report(form: &Form) -> Option<String> {
    let subject = name(form.get("subject"));
    Some(match form.get("done") {
        "publish" => {
            format!("Published the limit of {subject}. Every instance has it within two seconds.")
        }
        "withdraw" => format!("Withdrew the published limit of {subject}."),
        "no-limit" => format!("No limit was published for {subject}."),
        "ban" => format!("Banned {subject}."),
        "unban" => format!("Lifted the ban on {subject}."),
        "no-ban" => format!("There was no ban on {subject}."),
        "reset" => "Reset the client's usage, and ended any block.".into(),
        "block" => "Blocked the client.".into(),
        "override" => "Gave the client its own limit.".into(),
        "clear" => "Removed the client's own limits.".into(),
        _ => return None,
    })
}

pub fn client_query(namespace: &str, client: &Client) -> String {
    format!("namespace={}&client={}", name(namespace), client.key())
}

/// Keeps what a namespace or a range is written with. That needs no encoding in a query, and lets no link
/// put a sentence of its own on the page.
fn name(text: &str) -> String {
    text.chars().filter(|c| c.is_ascii_alphanumeric() || "-_.:/".contains(*c)).take(60).collect()
}

/// The key is a plain one, or a stored one from a log.
fn look_up(registry: &Registry, namespace: &str, key: &str) -> Result<Client, Mistake> {
    let key = key.trim();
    registry.client(namespace, key).or_else(|error| {
        // The one client of `key = global` has the empty key, which a form cannot tell from none.
        let global = || registry.client(namespace, "").ok().filter(|_| key == "global");
        let other = registry.listed_client(namespace, key).ok().or_else(global);
        other.ok_or_else(|| match error {
            ClientError::InvalidKey => Mistake::in_field(
                "key",
                "no client of that namespace could have this key; name one client, and not a range",
            ),
            error => Mistake::general(error),
        })
    })
}

async fn manage(registry: &Registry, form: &Form) -> Result<Client, Mistake> {
    let client = registry
        .listed_client(form.get("namespace"), form.get("client"))
        .map_err(Mistake::general)?;
    let result = match form.get("action") {
        "reset" => client.reset().await,
        "clear" => client.clear_limit().await,
        "block" => client.block(duration(form, "length")?).await,
        "override" => {
            let limit = form.get("limit").replace([' ', '_'], "").parse();
            let limit = limit
                .map_err(|_| Mistake::in_field("limit", "write a whole number, such as 500"))?;
            let window = WindowSize::seconds(duration(form, "window")?.as_secs());
            client.set_limit(window.map_err(|it| Mistake::in_field("window", it))?, limit).await
        }
        _ => return Err(Mistake::general("the page has no such action")),
    };
    result.map(|()| client).map_err(|error| match error {
        ClientError::Backend(failure) => Mistake::of_backend(failure),
        ClientError::InvalidDuration => Mistake::in_field("length", error),
        ClientError::UnknownWindow(_) => Mistake::in_field("window", error),
        error => Mistake::general(error),
    })
}

fn duration(form: &Form, field: &'static str) -> Result<Duration, Mistake> {
    let text = form.get(field).trim();
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M") {
        return Err(Mistake::in_field(field, "`M` could be minutes or months; write `m`, or days"));
    }
    let length = humantime::parse_duration(&text.to_lowercase());
    length.map_err(|_| Mistake::in_field(field, "write a length of time, such as 15m, 2h or 7d"))
}

fn of_fleet(error: FleetError, field: Option<&'static str>) -> Mistake {
    match (error, field) {
        (error @ FleetError::Backend(_), _) => Mistake::of_backend(error),
        (error @ FleetError::Invalid(ConfigError::InvalidDuration("ban")), _) => {
            Mistake::in_field("length", error)
        }
        (error, Some(field)) => Mistake::in_field(field, error),
        (error, None) => Mistake::general(error),
    }
}

fn log(registry: &Registry, request: &HttpRequest, form: &Form, subject: &str) {
    let request = ServiceRequest::from_request(request.clone());
    let operator = registry.client_ip().extract(&request).map(|address| address.to_string());
    let typed = |name| Some(form.get(name)).filter(|text| !text.is_empty());
    tracing::info!(
        action = form.get("action"),
        subject,
        namespace = typed("namespace"),
        limit = typed("limit"),
        window = typed("window"),
        length = typed("length"),
        operator = operator.ok(),
        "an operator changed the rate limits"
    );
}
