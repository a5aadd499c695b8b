//! A Lua script, and the calls of it.

use std::collections::HashMap;

use redis::{Arg, Cmd, Pipeline, Script};

pub struct LuaScript {
    pub source: String,
    pub hash: String,
}

impl LuaScript {
    pub fn new(source: &str) -> Self {
        let source = inline_constants(source);
        Self { hash: Script::new(&source).get_hash().to_owned(), source }
    }

    /// Adds calls of this script by its hash. The first carries the source, so none can miss it.
    pub fn add_calls<'a>(&self, calls: impl IntoIterator<Item = &'a Cmd>, commands: &mut Pipeline) {
        for (index, call) in calls.into_iter().enumerate() {
            commands.add_command(if index == 0 { self.with_source(call) } else { call.clone() });
        }
    }

    pub fn is_called_by(&self, call: &Cmd) -> bool {
        arguments(call).nth(1) == Some(self.hash.as_bytes())
    }

    pub fn with_source(&self, call: &Cmd) -> Cmd {
        let mut eval = redis::cmd("EVAL");
        eval.arg(&self.source).arg(arguments(call).skip(2).collect::<Vec<_>>());
        eval
    }
}

fn arguments(call: &Cmd) -> impl Iterator<Item = &[u8]> {
    call.args_iter().filter_map(|it| if let Arg::Simple(bytes) = it { Some(bytes) } else { None })
}

/// Puts the value of each top-level `local` with a name in capitals where that name is used. Lua would
/// otherwise capture them anew for every function on every call, which is a third of a lone call's time.
fn inline_constants(source: &str) -> String {
    let mut constants = HashMap::<&str, String>::new();
    let mut script = String::new();
    for line in source.lines() {
        let substitute = |text: &str, constants: &HashMap<&str, String>| -> String {
            let is_in_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
            let words = text.split_inclusive(|c| !is_in_word(c)).map(|piece| {
                let word = piece.trim_end_matches(|c| !is_in_word(c));
                constants.get(word).map_or(piece.into(), |value| piece.replacen(word, value, 1))
            });
            words.collect()
        };
        match line.strip_prefix("local ").and_then(|rest| rest.split_once(" = ")) {
            Some((names, values)) if names.starts_with(char::is_uppercase) => {
                for (name, value) in names.split(", ").zip(values.split(", ")) {
                    constants.insert(name, format!("({})", substitute(value, &constants)));
                }
            }
            _ => script += &substitute(line, &constants),
        }
        script.push('\n');
    }
    script
}
