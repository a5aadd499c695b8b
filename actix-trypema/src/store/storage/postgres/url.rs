//! The URLs that hosts hand out. The driver knows neither `verify-full` nor the files of a certificate.

use std::error::Error;

use percent_encoding::percent_decode_str;
use tokio_postgres::{
    Config,
    config::{ChannelBinding, SslMode},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{
    limit::is_padding,
    store::tls::{Verify, client_config},
};

/// These tell other clients how to pool, and mean nothing here.
const FOR_OTHER_CLIENTS: [&str; 6] = [
    "pgbouncer",
    "connection_limit",
    "pool_timeout",
    "statement_cache_size",
    "statement-cache-capacity",
    "supa",
];

/// The error never holds the password.
pub(super) fn parse(url: &str) -> Result<(Config, MakeRustlsConnect), String> {
    let url = url.trim_matches(is_padding);
    let (scheme, rest) = url.split_once("://").unwrap_or_default();
    if !["postgres", "postgresql"].iter().any(|known| scheme.eq_ignore_ascii_case(known)) {
        return Err("write `postgres://user:password@host:port/database`".into());
    }
    let (server, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (login, address) = server.rsplit_once('@').unwrap_or(("", server));
    if login.contains('/')
        || address.contains('#')
        || (login.is_empty() && query.contains('@') && address.contains(':'))
    {
        return Err("percent-encode `/`, `?` and `#` in the password".into());
    }
    let (mut mode, mut files, mut others) = (None, [None, None, None], Vec::new());
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        let value = percent_decode_str(value).decode_utf8_lossy().into_owned();
        match (&*name.to_ascii_lowercase(), &*value) {
            ("sslmode" | "ssl-mode", _) => mode = Some(value.to_ascii_lowercase()),
            ("ssl", "true" | "1") => mode = mode.or(Some("require".into())),
            ("sslrootcert", "system") => mode = Some("verify-full".into()),
            ("sslrootcert", _) => files[0] = Some(read(name, &value)?),
            ("sslcert", _) => files[1] = Some(read(name, &value)?),
            ("sslkey", _) => files[2] = Some(read(name, &value)?),
            ("schema", "public") => {}
            (name, _) if FOR_OTHER_CLIENTS.contains(&name) => {}
            _ => others.push(parameter),
        }
    }
    let login = if login.is_empty() { String::new() } else { login.replace('@', "%40") + "@" };
    let config = format!("postgres://{login}{address}?{}", others.join("&")).parse::<Config>();
    let mut config = config.map_err(|error| error.source().unwrap_or(&error).to_string())?;
    if config.get_hosts().is_empty() && config.get_hostaddrs().is_empty() {
        return Err("it names no host".into());
    }
    if config.get_application_name().is_none() {
        config.application_name("actix-trypema");
    }

    let [roots, certificate, key] = files.each_ref().map(Option::as_deref);
    let least = match (roots, config.get_channel_binding()) {
        // As in libpq, a root that is given is always checked.
        (Some(_), _) => Verify::Issuer,
        // A login that is bound to a certificate proves nothing if anyone may show that certificate.
        (None, ChannelBinding::Require) => Verify::Key,
        (None, _) => Verify::Nothing,
    };
    let (mode, verify) = match mode.as_deref() {
        Some("disable") => (SslMode::Disable, Verify::Nothing),
        None | Some("allow" | "prefer") => (SslMode::Prefer, least),
        Some("require" | "no-verify") => (SslMode::Require, least),
        Some("verify-ca") if roots.is_none() => {
            return Err("`verify-ca` needs `sslrootcert`; or write `verify-full`".into());
        }
        Some("verify-ca") => (SslMode::Require, Verify::Issuer),
        Some("verify-full") => (SslMode::Require, Verify::Name),
        Some(_) => {
            return Err(
                "`sslmode` is one of disable, prefer, require, verify-ca and verify-full".into()
            );
        }
    };
    if certificate.is_some() != key.is_some() {
        return Err("give `sslcert` and `sslkey` together".into());
    }
    config.ssl_mode(mode);
    let tls =
        client_config(verify, roots, certificate.zip(key)).map_err(|error| error.to_string())?;
    Ok((config, MakeRustlsConnect::new(tls)))
}

fn read(parameter: &str, path: &str) -> Result<Vec<u8>, String> {
    std::fs::read(path)
        .map_err(|error| format!("the file of `{parameter}` cannot be read: {error}"))
}
