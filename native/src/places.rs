//! Where each system keeps a user's caches.

use std::{env, path::PathBuf};

/// A folder that a variable names. A shell does not expand the `~` in every place where it is set.
pub(crate) fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}

pub(crate) fn user_caches() -> Option<PathBuf> {
    caches_on(env::consts::OS, &path_variable, env::home_dir())
}

/// `XDG_CACHE_HOME` counts everywhere, since whoever sets it means it.
pub(crate) fn caches_on(
    system: &str,
    variable: &dyn Fn(&str) -> Option<PathBuf>,
    home: Option<PathBuf>,
) -> Option<PathBuf> {
    variable("XDG_CACHE_HOME").or_else(|| match system {
        "windows" => variable("LOCALAPPDATA").or_else(|| Some(home?.join("AppData").join("Local"))),
        "macos" => Some(home?.join("Library").join("Caches")),
        _ => Some(home?.join(".cache")),
    })
}

#[cfg(test)]
mod tests {
    use std::path::PathBuf;

    #[test]
    fn each_system_has_its_own_place() {
        for (system, set, wanted) in [
            ("linux", "LOCALAPPDATA", "home/.cache"),
            ("macos", "", "home/Library/Caches"),
            ("windows", "", "home/AppData/Local"),
            ("windows", "LOCALAPPDATA", "named"),
            ("macos", "XDG_CACHE_HOME", "named"),
        ] {
            let variable = |name: &str| (name == set).then(|| "named".into());
            let found = super::caches_on(system, &variable, Some("home".into()));
            assert_eq!(found, Some(PathBuf::from(wanted)), "{system} with {set}");
        }
        assert_eq!(super::caches_on("linux", &|_| None, None), None);
    }
}
