"""Why a GPU cannot be used, or is slower than it could be, with the fix for each cause."""
