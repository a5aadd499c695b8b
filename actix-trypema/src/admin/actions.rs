//! What the page's forms do.

use std::collections::BTreeSet;

use actix_web::{HttpRequest, dev::ServiceRequest};

use super::{
    client_actions,
    done::Done,
    form::{Form, Mistake, without_grouping},
    text::client_query,
};
use crate::{
    Client, ClientError, ConfigError, FleetError, KeyExtractor, Limit, Registry, WindowLimit,
};

/// Returns the query of the page to show next, and what that is to report on.
pub async fn carry_out(
    registry: &Registry,
    request: &HttpRequest,
    form: &Form,
) -> Result<(String, Done), Mistake> {
    let (action, namespace) = (form.get("action"), form.get("namespace"));
    let (mut query, range) = (String::new(), form.get("range").trim());
    let subject = match action {
        "look-up" => {
            let client = look_up(registry, namespace, form.get("key"))?;
            return Ok((client_query(namespace, &client), Done::default()));
        }
        "publish" => {
            publish(registry, form).await?;
            namespace.to_owned()
        }
        "withdraw" => {
            registry.withdraw_limit(namespace).await.map_err(|it| of_fleet(it, None))?;
            namespace.to_owned()
        }
        "ban" => {
            if !range.contains(|it: char| it.is_ascii_hexdigit()) {
                return Err(Mistake::in_field("range", FleetError::InvalidRange(range.into())));
            }
            let length = form.duration("length")?;
            registry.ban(range, length).await.map_err(|it| of_fleet(it, Some("range")))?;
            range.to_owned()
        }
        "unban" => {
            registry.unban(range).await.map_err(|it| of_fleet(it, None))?;
            range.to_owned()
        }
        _ => {
            let client = client_actions::carry_out(registry, form).await?;
            query = client_query(namespace, &client);
            client.key()
        }
    };
    log(registry, request, form, &subject);
    Ok((query, Done::new(action, &subject)))
}

/// It asks first if a window would go, or its count would start anew.
async fn publish(registry: &Registry, form: &Form) -> Result<(), Mistake> {
    let (namespace, text) = (form.get("namespace"), form.get("limit"));
    let limit =
        text.parse::<Limit>().or_else(|error| without_grouping(text).parse().map_err(|_| error));
    let limit = limit.map_err(|it| Mistake::in_field("limit", it))?;
    // Another operator may have published a moment ago.
    registry.bans().await.map_err(|it| of_fleet(it, None))?;
    let after = registry.policies_under(namespace, &limit).map_err(Mistake::general)?;
    let before = registry.policies().into_iter().filter(|it| it.namespace == namespace);
    let mut losses = BTreeSet::new();
    for (before, after) in before.zip(after) {
        for old in before.limits {
            let kind = |it: &WindowLimit| (it.calendar, it.burst.is_some());
            losses.extend(match after.limits.iter().find(|new| new.window == old.window) {
                None => Some(format!("the limit of {old} would go")),
                Some(new) if kind(new) != kind(&old) => {
                    Some(format!("what is counted under {old} would start from zero under {new}"))
                }
                Some(_) => None,
            });
        }
    }
    if !losses.is_empty() {
        form.confirm(Vec::from_iter(losses).join("; "))?;
    }
    registry.publish_limit(namespace, limit).await.map_err(|it| of_fleet(it, Some("limit")))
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
            ClientError::MissingRoute => Mistake::in_field("key", error),
            error => Mistake::general(error),
        })
    })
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
        amount = typed("amount"),
        window = typed("window"),
        length = typed("length"),
        operator = operator.ok(),
        "an operator changed the rate limits"
    );
}
