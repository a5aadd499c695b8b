//! Tells the errors that waiting will not mend from an outage, and names their fixes.

use super::{
    pool::{Error, describe},
    table::CREATE,
};

/// `None` for a server that is merely down, starting or full.
pub(super) fn fault(error: &Error, user: &str) -> Option<String> {
    let Error::Postgres(error) = error else { return None };
    let (cause, code) = (describe(error), error.code().map_or("", |code| code.code()));
    // PgBouncer has one code for all of its errors.
    let says = |text| cause.contains(text);
    let grant = format!("GRANT SELECT, INSERT, UPDATE, DELETE ON actix_trypema TO \"{user}\";");
    let fix = match code {
        _ if says("pg_hba.conf") => "allow this host there, or set the URL's `sslmode`".into(),
        _ if code.starts_with("28")
            || says("authentication")
            || says("password missing")
            || says("no such user") =>
        {
            "check the URL's user and password".into()
        }
        _ if code == "3D000" || says("no such database") => {
            "create the database, or correct its name in the URL".into()
        }
        "42501" if says("for database") => {
            format!("have its owner run `GRANT CONNECT ON DATABASE <name> TO \"{user}\";`")
        }
        "42501" if says("for table") => format!("have its owner run `{grant}`"),
        "42501" | "3F000" => format!("have a role that may run `{CREATE}; {grant}`"),
        "25006" => "the URL must lead to the primary".into(),
        _ if code.starts_with("42") => format!("the table must be as `{CREATE}` makes it"),
        _ if says("does not support TLS") => {
            "turn TLS on in the server, or write `sslmode=prefer`".into()
        }
        _ if says("certificate") || says("SSL required") => {
            "check the URL's `sslmode`, `sslrootcert` and `sslcert`".into()
        }
        _ if says("invalid configuration")
            || says("unsupported startup parameter")
            || code == "22023" =>
        {
            "check the URL".into()
        }
        _ => return None,
    };
    Some(format!("{cause}; {fix}"))
}
