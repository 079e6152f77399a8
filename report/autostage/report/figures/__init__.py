"""Works out the geometry and the figures of each part of the page. The templates turn them into markup."""
