//! The C interface of the MPI library that a job has, which is loaded when the job starts.
//!
//! There are two such interfaces. Open MPI and Spectrum MPI name things by the addresses of symbols.
//! MPICH and its relatives (Intel, Cray, MVAPICH, Microsoft) name them by fixed 32-bit numbers.

use std::{
    env,
    ffi::{OsString, c_int, c_void},
    path::PathBuf,
    ptr::null_mut,
};

use coracle::DType;
use libloading::Library;

use super::ReduceOp;

/// A communicator, a datatype or an op. Every 64-bit calling convention passes a pointer and a 32-bit
/// number in the same register or slot, and the target is little-endian, so one type serves both.
pub(super) type Handle = usize;

const OPEN_MPI: &[&str] = &["libmpi.so.40", "libmpi_ibm.so.3", "libmpi.40.dylib"];
const MPICH: &[&str] =
    &["libmpi.so.12", "libmpich.so.12", "libmpi_cray.so.12", "libmpi.12.dylib", "msmpi.dll"];
const THREAD_SERIALIZED: c_int = 2;

macro_rules! functions {
    ($($field:ident = $symbol:literal($($parameter:ty),*);)*) => {
        /// Errors are fatal to the job, as they are by default, so no result needs a look.
        pub(super) struct Functions {
            $(pub $field: unsafe extern "C" fn($($parameter),*) -> c_int,)*
        }

        impl Functions {
            fn of(library: &Library) -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are those of the standard, and the library is never unloaded.
                unsafe { Ok(Self { $($field: *library.get($symbol.as_bytes())?),* }) }
            }
        }
    };
}

functions! {
    initialized = "MPI_Initialized"(*mut c_int);
    init_thread = "MPI_Init_thread"(*mut c_void, *mut c_void, c_int, *mut c_int);
    query_thread = "MPI_Query_thread"(*mut c_int);
    finalize = "MPI_Finalize"();
    finalized = "MPI_Finalized"(*mut c_int);
    abort = "MPI_Abort"(Handle, c_int);
    rank = "MPI_Comm_rank"(Handle, *mut c_int);
    size = "MPI_Comm_size"(Handle, *mut c_int);
    split_type = "MPI_Comm_split_type"(Handle, c_int, c_int, Handle, *mut Handle);
    barrier = "MPI_Barrier"(Handle);
    broadcast = "MPI_Bcast"(*mut u8, c_int, Handle, c_int, Handle);
    all_gather = "MPI_Allgather"(*const u8, c_int, Handle, *mut u8, c_int, Handle, Handle);
    all_to_all = "MPI_Alltoall"(*const u8, c_int, Handle, *mut u8, c_int, Handle, Handle);
    all_reduce = "MPI_Allreduce"(*const u8, *mut u8, c_int, Handle, Handle, Handle);
    reduce_scatter = "MPI_Reduce_scatter_block"(*const u8, *mut u8, c_int, Handle, Handle, Handle);
}

pub(super) struct Mpi {
    library: Library,
    pub call: Functions,
    is_open_mpi: bool,
}

/// The libraries to try, with those that fit the launcher first.
fn candidates() -> Vec<OsString> {
    if let Some(named) = env::var_os("CORACLE_MPI").filter(|it| !it.is_empty()) {
        return vec![named];
    }
    let is_mpich =
        env::var_os("PMI_SIZE").is_some() && env::var_os("OMPI_COMM_WORLD_SIZE").is_none();
    let families = if is_mpich { [MPICH, OPEN_MPI] } else { [OPEN_MPI, MPICH] };
    // An environment such as conda's has its mpirun on the PATH, but not its libraries on the loader's.
    let launcher = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .find_map(|folder| folder.join("mpirun").canonicalize().ok());
    let beside = launcher.and_then(|it| Some(it.parent()?.parent()?.join("lib")));
    let folders = || beside.iter().cloned().chain([PathBuf::new()]);
    let paths = |names: &'static [&str]| {
        folders().flat_map(|folder| names.iter().map(move |it| folder.join(it).into_os_string()))
    };
    families.into_iter().flat_map(paths).collect()
}

fn open(path: &OsString) -> Result<Library, libloading::Error> {
    // SAFETY: it is the job's MPI library, which is made to be loaded.
    unsafe {
        // Open MPI's plug-ins look for its symbols among the global ones.
        #[cfg(unix)]
        use libloading::os::unix;
        #[cfg(unix)]
        return unix::Library::open(Some(path), unix::RTLD_NOW | unix::RTLD_GLOBAL).map(Into::into);
        #[cfg(not(unix))]
        Library::new(path)
    }
}

impl Mpi {
    /// The error says why the likeliest library does not load.
    pub fn load() -> Result<Self, String> {
        let mut failures = Vec::new();
        for path in candidates() {
            match open(&path).and_then(|it| Ok((Functions::of(&it)?, it))) {
                Ok((call, library)) => {
                    let is_open_mpi = address(&library, "ompi_mpi_comm_world").is_some();
                    return Ok(Self { library, call, is_open_mpi });
                }
                Err(error) => failures.push(error.to_string()),
            }
        }
        Err(failures.swap_remove(0))
    }

    fn handle(&self, open_mpi: &str, mpich: Handle) -> Handle {
        if !self.is_open_mpi {
            return mpich;
        }
        address(&self.library, &format!("ompi_mpi_{open_mpi}")).expect("every Open MPI has it")
    }

    pub fn world(&self) -> Handle {
        self.handle("comm_world", 0x4400_0000)
    }

    pub fn byte(&self) -> Handle {
        self.handle("byte", 0x4c00_010d)
    }

    /// For elements of 32 or 64 bits, and for the parts of a c64. Returns their size too.
    pub fn datatype(&self, dtype: DType) -> (Handle, usize) {
        match dtype {
            DType::I32 => (self.handle("int32_t", 0x4c00_0405), 4),
            DType::U32 => (self.handle("uint32_t", 0x4c00_0406), 4),
            DType::I64 => (self.handle("int64_t", 0x4c00_0809), 8),
            DType::F64 => (self.handle("double", 0x4c00_080b), 8),
            _ => (self.handle("float", 0x4c00_040a), 4),
        }
    }

    pub fn op(&self, op: ReduceOp) -> Handle {
        match op {
            ReduceOp::Max => self.handle("op_max", 0x5800_0001),
            ReduceOp::Min => self.handle("op_min", 0x5800_0002),
            ReduceOp::Sum | ReduceOp::Mean => self.handle("op_sum", 0x5800_0003),
        }
    }

    pub fn is_started(&self) -> bool {
        // SAFETY: this may be asked at any time.
        answer(|it| unsafe { (self.call.initialized)(it) }) != 0
    }

    pub fn is_finished(&self) -> bool {
        // SAFETY: this may be asked at any time.
        answer(|it| unsafe { (self.call.finalized)(it) }) != 0
    }

    /// Starts MPI unless another library has. Returns whether any thread may call it in its turn.
    pub fn start(&self) -> bool {
        // SAFETY: it is started once, and needs no command line.
        let level = answer(|level| unsafe {
            match self.is_started() {
                true => (self.call.query_thread)(level),
                false => (self.call.init_thread)(null_mut(), null_mut(), THREAD_SERIALIZED, level),
            }
        });
        level >= THREAD_SERIALIZED
    }

    /// This process's rank in a group, and the group's size. MPI must have started.
    pub fn place_in(&self, group: Handle) -> (usize, usize) {
        // SAFETY: the library checks the handle, and writes one number.
        let ask = |question: unsafe extern "C" fn(Handle, *mut c_int) -> c_int| unsafe {
            answer(|it| question(group, it)) as usize
        };
        (ask(self.call.rank), ask(self.call.size))
    }

    /// The group of the ranks on this machine. Every rank must call it.
    pub fn machine(&self) -> Handle {
        let (shared, no_info) =
            (c_int::from(!self.is_open_mpi), self.handle("info_null", 0x1c00_0000));
        let mut machine = 0;
        // SAFETY: the handles are the library's own, and `machine` has room for either kind.
        unsafe { (self.call.split_type)(self.world(), shared, 0, no_info, &raw mut machine) };
        machine
    }
}

fn address(library: &Library, symbol: &str) -> Option<Handle> {
    // SAFETY: only the symbol's address is taken.
    unsafe { library.get::<*const c_void>(symbol.as_bytes()).ok().map(|it| it.addr()) }
}

fn answer(ask: impl FnOnce(*mut c_int) -> c_int) -> c_int {
    let mut number = 0;
    ask(&raw mut number);
    number
}
