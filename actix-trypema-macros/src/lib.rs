//! The `#[rate_limit]` attribute. Depend on `actix-trypema`, which re-exports it.

mod errors;
mod expand;
mod guide;
mod handler;
mod module;
mod options;
mod parse;
#[cfg(test)]
mod same_rules;
mod site;
mod validate;
mod values;

use proc_macro::TokenStream;

/// Limits how often a handler may be called. The limit is decided before any of the handler's
/// extractors starts, unless it uses `arg(..)`.
///
/// `#[rate_limit(namespace = "login", per_minute = 5, headers = off, on_error = fail_closed)]`
///
/// It goes on an `async fn`, above or below the route attribute. Several on one function are one
/// decision: a request that any of them refuses is charged to none. On an inline module, it applies to
/// each function that has a route attribute and no `#[rate_limit]` of its own;
/// `#[rate_limit(skip)]` exempts one.
///
/// | Option | Values (default first) | Meaning |
/// |---|---|---|
/// | `namespace` | required, `[a-z0-9-]{1,32}` | Names the budget. Handlers with one namespace share it. |
/// | `per_second`, `per_minute`, `per_hour`, `per_day`, `per_week` | an expression, `arg(..)` | At most that many in any window of that length. Several may stand together. |
/// | `per_month`, `per_year` | as above | At most that many in a calendar month or year, in UTC. |
/// | `align` | `utc`, `"Europe/Berlin"` | The `per_*` windows are calendar ones: `per_day` starts anew at midnight. |
/// | `burst` | an expression | The shortest window is a token bucket of that size. |
/// | `limit` with `window` | as above; `"90s"`, `"15m"`, `"7d"` | Any other window. |
/// | `limit` alone | `configured`, `arg(..)` | The `Registry` gives the windows, or each request brings a `Limit`. |
/// | `max_delay` | a duration | A request that can be admitted within it waits its turn. |
/// | `concurrent` | an expression, `arg(..)` | At most that many at once, each until its response's body ends. |
/// | `key` | `ip`, `global`, `bearer`, `header("name")`, `extractor(EXPR)`, `arg(..)`, `arg_or_ip(..)` | Who is counted. `arg_or_ip` takes an `Option`, and counts `None` by address. |
/// | `cost` | `1`, an expression, `arg(..)`, `reserve(..)` | What a request spends. 0 bypasses. A reserved estimate is settled through `ActualCost`. |
/// | `backend` | `"default"`, a name | Looked up in the `Registry`. |
/// | `strategy` | `absolute`, `suppressed` | A hard stop, or gradual shedding. |
/// | `headers` | `legacy`, `ietf`, `github`, `openai`, `off` | How the limit is advertised. |
/// | `remaining_header` | `false`, `true` | Also advertise what remains. |
/// | `responder` | an expression | A `RejectionResponder`. |
/// | `exclude` | a path to `fn(&ServiceRequest) -> bool` | Requests that are not counted. |
/// | `on_key_error` | `reject`, `bypass`, `global` | For a request without a key. |
/// | `on_error` | `fail_open`, `fail_closed`, `fallback`, `custom(PATH)` | For a backend failure. |
/// | `backend_timeout` | `"200ms"` | How long a request waits for the backend. |
/// | `permissive` | `false`, `true` | Shadow mode: count, but admit everything. |
/// | `record_outcome` | `false`, `true` | Record the decision even if the handler takes no `RateLimitInfo`. |
/// | `count` | `all`, `failures`, `when(PATH)` | Which responses stay counted. |
/// | `block_for` | a duration, or `["1m", "15m", "24h"]` | Once refused, the key stays refused for this long. Each block in a row takes the next length. |
///
/// `arg(EXPR)` is an expression over the handler's own parameters, such as
/// `key = arg(form.email.to_lowercase())` or `cost = arg(items.len())`. It may use `.await` and `?`,
/// and a rate of `None` means no limit. Any other expression is evaluated once.
#[proc_macro_attribute]
pub fn rate_limit(options: TokenStream, item: TokenStream) -> TokenStream {
    expand::defer(&options.into(), item.into()).into()
}

/// The second stage of [`rate_limit`], which runs after the function's other attributes.
#[doc(hidden)]
#[proc_macro_attribute]
pub fn __rate_limit_expand(options: TokenStream, item: TokenStream) -> TokenStream {
    expand::guard(options.into(), item.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// One page of `actix_trypema::guide`.
#[doc(hidden)]
#[proc_macro]
pub fn __guide_page(name: TokenStream) -> TokenStream {
    let page = syn::parse(name).and_then(|name| guide::page(&name));
    page.unwrap_or_else(syn::Error::into_compile_error).into()
}
