from omnictl.errors import Error as Error
